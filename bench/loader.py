"""What `resumable` costs beside the bare loader, and what a resume far into a pass costs."""

import itertools
import random
import statistics
import time

import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import midrun
from bench.report import table

BATCH = 32


class Images(Dataset):
    """CIFAR's shape and usual augmentation, already in memory."""

    def __init__(self):
        self.pixels = torch.randint(256, (2000, 3, 40, 40), dtype=torch.uint8)

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        top, left = random.randrange(9), random.randrange(9)
        image = self.pixels[index % 2000, :, top : top + 32, left : left + 32]
        return (image.flip(2) if random.random() < 0.5 else image).float().div_(255).sub_(0.5), index % 10


class Counting(Dataset):
    loads = 0

    def __len__(self):
        return 101_000 * BATCH

    def __getitem__(self, index):
        self.loads += 1
        return index

    def __getitems__(self, indices):
        self.loads += len(indices)
        return indices


def throughput(dataset, workers, batches, turns):
    """Short turns, in pairs, since the machine's speed drifts by more than the difference."""
    bare = DataLoader(dataset, BATCH, shuffle=True, num_workers=workers)
    sources = [iter(bare), iter(midrun.resumable(bare))]
    times = [[], []]
    for turn in range(turns + 1):
        for which in (0, 1) if turn % 2 else (1, 0):
            start = time.perf_counter()
            count = sum(1 for _ in itertools.islice(sources[which], batches))
            times[which].append((time.perf_counter() - start) / count)
    cost = statistics.median(1 - theirs / ours for theirs, ours in zip(times[0][1:], times[1][1:], strict=True))
    return [*(f"{statistics.median(each) * 1e6:.0f}" for each in times), f"{cost:.1%}" + " **missed**" * (cost >= 0.03)]


def far_resume():
    from torchdata.stateful_dataloader import StatefulDataLoader

    def ours():
        return midrun.resumable(DataLoader(Counting(), BATCH, shuffle=True, collate_fn=list))

    def theirs():
        return StatefulDataLoader(Counting(), BATCH, shuffle=True, collate_fn=list)

    rows = []
    for name, make in {"midrun.resumable": ours, "StatefulDataLoader": theirs}.items():
        first, fresh = make(), make()
        batches = iter(first)
        sum(1 for _ in itertools.islice(batches, 100_000))
        state, start = first.state_dict(), time.perf_counter()
        fresh.load_state_dict(state)
        batch, seconds = next(iter(fresh)), time.perf_counter() - start
        assert batch == next(batches)
        rows.append([name, str(fresh.dataset.loads - BATCH), f"{seconds:.2f}"])
    return table(["Resume at batch 100,000", "Skipped samples loaded", "Seconds to the next batch"], rows)


def measure(rounds):
    datasets = {"Images": Images(), "Rows of a tensor": TensorDataset(torch.randn(1_000_000, 16))}
    rows = [
        [f"{name}, {workers} workers", *throughput(dataset, workers, 100, 20 * rounds)]
        for name, dataset in datasets.items()
        for workers in (0, 2)
    ]
    header = [f"Batches of {BATCH}", "Bare, µs", "Wrapped, µs", "Throughput lost"]
    return f"{table(header, rows)}\n{far_resume()}"
