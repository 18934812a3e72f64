"""The table of loader kinds, written the way that people write them."""

import random
import warnings
from pathlib import PurePath

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import DataLoader


def noisy(index):
    return torch.tensor([index, random.random(), np.random.randn(), torch.rand(())], dtype=torch.float64)


def share(items):
    worker = data.get_worker_info()
    return items if worker is None else items[worker.id :: worker.num_workers]


class Augmented(data.Dataset):
    def __init__(self, size=7):
        self.size, self.loaded = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        return noisy(index)


class Jitter:
    def __init__(self):
        self.numpy, self.python, self.torch = np.random.default_rng(), random.Random(), torch.Generator()

    def __call__(self, sample):
        return sample + self.numpy.random() + self.python.random() + torch.rand((), generator=self.torch)


class Transformed(Augmented):
    def __init__(self):
        super().__init__()
        self.transforms = [Jitter()]

    def __getitem__(self, index):
        return self.transforms[0](noisy(index))


def shuffled_collate(samples):
    return torch.stack(samples)[torch.randperm(len(samples))]


class Shuffler(data.Sampler):
    """Counts its passes itself, and shuffles its list in place."""

    def __init__(self, size=7, seed=0):
        self.order, self.seed, self.passes = list(range(size)), seed, 0

    def __iter__(self):
        self.passes += 1
        random.Random(self.seed + self.passes).shuffle(self.order)
        return iter(self.order)


class Lazy(data.Sampler):
    """Draws as it goes, from the global generators and from one that it makes on first use."""

    rng = None

    def __iter__(self):
        self.rng = self.rng or np.random.default_rng(3)
        for _ in range(7):
            yield int(random.randrange(7) + abs(np.random.randn()) * 9 + torch.rand(()) * 9 + self.rng.integers(7)) % 7


class Buckets(data.Sampler):
    def __init__(self):
        self.buckets, self.generator = [[0, 1, 2], [3, 4], [5, 6]], random.Random(1)

    def __iter__(self):
        self.generator.shuffle(self.buckets)
        for bucket in self.buckets:
            self.generator.shuffle(bucket)
            yield bucket


class Reversed(data.DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class Stream(data.IterableDataset):
    """No state_dict. Its workers get unequal shares, and its order depends on all earlier passes."""

    def __init__(self, seed=0):
        self.files, self.seed, self.passes = [PurePath(str(n)) for n in range(9)], seed, 0
        # torch cannot send its own kind to a spawned worker.
        self.generator = np.random.RandomState(0)

    def __iter__(self):
        self.passes += 1
        random.Random(self.seed + self.passes).shuffle(self.files)
        worker = data.get_worker_info()
        for file in self.files if worker is None else [self.files[:2], self.files[2:]][worker.id - 1]:
            yield noisy(int(file.name)) + self.generator.rand()


class Counted(data.IterableDataset):
    """Starts over as a pass ends."""

    reads = 0

    def __init__(self, size=7):
        self.size, self.cursor = size, {"next": 0, "passes": 0}

    def __iter__(self):
        items = share(range(self.size))
        while self.cursor["next"] < len(items):
            self.cursor["next"] += 1
            Counted.reads += 1
            yield noisy(items[self.cursor["next"] - 1] + 100 * self.cursor["passes"])
        self.cursor = {"next": 0, "passes": self.cursor["passes"] + 1}

    def state_dict(self):
        return self.cursor

    def load_state_dict(self, state):
        self.cursor = state


class Sealed(Counted):
    """The same, with its state where only state_dict can reach it."""

    __slots__ = ("cursor",)


class Deferred(data.IterableDataset):
    """Starts over as a pass begins, unless a state was loaded."""

    def __init__(self):
        self.given, self.resume_at = 0, None

    def __iter__(self):
        self.given, self.resume_at = self.resume_at or 0, None
        for index in share(range(8))[self.given :]:
            self.given += 1
            yield noisy(index)

    def state_dict(self):
        return {"given": torch.tensor(self.given)}

    def load_state_dict(self, state):
        self.resume_at = int(state["given"])


class Forgetful(Deferred):
    """Its state leaves out a buffer."""

    def __iter__(self):
        yield from list(super().__iter__())


class Cursor:
    def __init__(self):
        self.given = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.given == 7:
            raise StopIteration
        self.given += 1
        return noisy(self.given)

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class HasCursor(data.IterableDataset):
    def __iter__(self):
        return Cursor()


def hugging_face(shuffled=False):
    import datasets

    source = datasets.Dataset.from_dict({"n": range(8)}).to_iterable_dataset(num_shards=4)
    # The noise comes last, since a shuffle reads its shards on threads, which race for the global generators.
    source = source.shuffle(seed=1, buffer_size=4) if shuffled else source
    return source.map(lambda row: {"noise": random.random()})


def one_node(dataset):
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(dataset, 1, 2)


def torchdata(dataset, *arguments, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader, sampler

    if options.pop("distributed", False):
        options["sampler"] = sampler.StatefulDistributedSampler(dataset, 2, 1)
    with warnings.catch_warnings(action="ignore"):
        return StatefulDataLoader(dataset, *arguments, **options)


def mapped(*arguments, **options):
    return DataLoader(Augmented(), *arguments, **options)


PERSISTENT = {"num_workers": 2, "persistent_workers": True}

LIKE_THE_BARE_LOADER = {
    "in order": lambda: mapped(3),
    "distributed": lambda: mapped(2, sampler=data.DistributedSampler(range(7), 2, 1, seed=3)),
    "distributed, dropping": lambda: mapped(1, sampler=data.DistributedSampler(range(7), 3, 2, drop_last=True)),
    "distributed, custom": lambda: mapped(2, sampler=Reversed(range(7), 2, 0)),
    "custom sampler": lambda: mapped(3, sampler=Shuffler()),
    "custom sampler, workers": lambda: mapped(3, sampler=Shuffler(), drop_last=True, **PERSISTENT),
    "custom batch sampler": lambda: mapped(batch_sampler=Buckets()),
    "stream": lambda: DataLoader(Stream(), 4),
    "stream, unbatched": lambda: DataLoader(HasCursor(), None),
    "stream, workers": lambda: DataLoader(Stream(), 2, num_workers=2, drop_last=True),
    "stream, persistent": lambda: DataLoader(Stream(), 3, **PERSISTENT),
    "stateful stream": lambda: DataLoader(Counted(), 3),
    "stateful stream, sealed": lambda: DataLoader(Sealed(), 3),
    "stateful stream, workers": lambda: DataLoader(Counted(), 2, num_workers=2),
    "stateful stream, persistent": lambda: DataLoader(Sealed(), 2, **PERSISTENT),
    "stateful stream, deferred": lambda: DataLoader(Deferred(), 4),
    "stateful stream, forgetful": lambda: DataLoader(Forgetful(), 3),
    "torchdata, stream": lambda: torchdata(HasCursor(), 2, num_workers=1, snapshot_every_n_steps=2),
    "hugging face": lambda: DataLoader(hugging_face(), 3),
    "hugging face, one node": lambda: DataLoader(one_node(hugging_face()), 2, **PERSISTENT),
    "hugging face, shuffled": lambda: DataLoader(hugging_face(shuffled=True), 3),
    "hugging face, shuffled, workers": lambda: DataLoader(hugging_face(shuffled=True), 2, num_workers=2),
}
KINDS = LIKE_THE_BARE_LOADER | {
    "shuffled": lambda: mapped(3, shuffle=True),
    "drop last": lambda: mapped(3, shuffle=True, drop_last=True),
    "unbatched": lambda: mapped(None, shuffle=True),
    "weighted": lambda: mapped(2, sampler=data.WeightedRandomSampler(range(1, 8), 5)),
    "subset": lambda: mapped(batch_sampler=data.BatchSampler(data.SubsetRandomSampler([1, 3, 4, 6]), 3, False)),
    "random collate": lambda: mapped(3, collate_fn=shuffled_collate),
    "own generators": lambda: DataLoader(Transformed(), 3),
    "workers": lambda: mapped(3, shuffle=True, num_workers=2),
    "persistent": lambda: mapped(3, shuffle=True, **PERSISTENT),
    "lazy sampler": lambda: mapped(3, sampler=Lazy()),
    "torchdata": lambda: torchdata(Augmented(), 3, shuffle=True),
    "torchdata, distributed": lambda: torchdata(Augmented(), 2, distributed=True),
}
