"""`resumable`."""

import itertools
import random

import numpy as np
import pytest
import torch
from support import assert_same, contents, through
from torch.utils import data
from torch.utils.data import DataLoader

import midrun


class Augmented(data.Dataset):
    def __init__(self, size=7):
        self.size, self.loaded = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())], dtype=torch.float64)


def shuffled_collate(samples):
    return torch.stack(samples)[torch.randperm(len(samples))]


KINDS = {
    "shuffled": {"batch_size": 3, "shuffle": True},
    "in order": {"batch_size": 3},
    "drop last": {"batch_size": 3, "shuffle": True, "drop_last": True},
    "unbatched": {"batch_size": None, "shuffle": True},
    "weighted": {"batch_size": 2, "sampler": data.WeightedRandomSampler(range(1, 8), 5)},
    "subset": {"batch_sampler": data.BatchSampler(data.SubsetRandomSampler([1, 3, 4, 6]), 3, False)},
    "random collate": {"batch_size": 3, "collate_fn": shuffled_collate},
    "workers": {"batch_size": 3, "shuffle": True, "num_workers": 2},
    "persistent": {"batch_size": 3, "shuffle": True, "num_workers": 2, "persistent_workers": True},
}


def wrapped(seed=0, size=7, **options):
    torch.manual_seed(seed)
    return midrun.resumable(DataLoader(Augmented(size), **options))


def events(loader, epochs=3):
    """Each batch, and "end" where end-of-epoch code would run."""
    while loader.epoch < epochs:
        yield from loader
        yield "end"


@pytest.mark.parametrize("kind", KINDS)
def test_stopped_at_every_position_of_three_epochs(tmp_path, kind):
    loader, expected = wrapped(**KINDS[kind]), []
    for event in itertools.chain([None], events(loader)):
        expected.append(event)
        midrun.save(tmp_path / str(len(expected)), {"data": loader})
    assert len(expected) == 1 + 3 * (len(loader) + 1)
    for stop in range(1, len(expected) + 1):
        fresh = midrun.load(tmp_path / str(stop), {"data": wrapped(seed=1, **KINDS[kind])})["data"]
        assert_same(list(events(fresh)), expected[stop:])


def test_each_epoch_has_every_sample_once_with_new_order_and_noise():
    loader = wrapped(size=50, batch_size=8, shuffle=True)
    first, second = torch.cat(list(loader)), torch.cat(list(loader))
    assert sorted(first[:, 0].tolist()) == sorted(second[:, 0].tolist()) == list(range(50))
    assert not torch.equal(first[:, 0], second[:, 0])
    assert len(torch.cat([first, second])[:, 1:].round(decimals=6).unique()) > 295


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"num_workers": 1, "multiprocessing_context": "spawn"}])
def test_workers_do_not_change_the_batches(options):
    assert_same(list(wrapped(**KINDS["shuffled"], **options)), list(wrapped(**KINDS["shuffled"])))


def test_two_loaders_shuffle_differently():
    a, b = (midrun.resumable(DataLoader(range(50), batch_size=50, shuffle=True)) for _ in range(2))
    assert not torch.equal(*a, *b)


@pytest.mark.parametrize("workers", [0, 1])
def test_iterating_leaves_the_global_generators_alone(workers):
    loader = wrapped(**KINDS["shuffled"], num_workers=workers)
    before = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    list(loader)
    assert_same((random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()), before)


def test_a_resume_loads_no_skipped_sample(path):
    loader = wrapped(size=1000, batch_size=10, shuffle=True)
    list(itertools.islice(loader, 90))
    fresh = through(path, loader, wrapped(size=1000, batch_size=10, shuffle=True))
    assert_same(next(iter(fresh)), next(iter(loader)))
    assert len(fresh.dataset.loaded) == 10


@pytest.mark.parametrize("kind", ["shuffled", "persistent"])
def test_after_break_the_pass_continues(kind):
    expected, loader = list(wrapped(**KINDS[kind])), wrapped(**KINDS[kind])
    assert_same([next(iter(loader)) for _ in expected], expected)
    assert loader.epoch == 0 and list(loader) == [] and loader.epoch == 1


def test_an_iterator_from_before_the_load_follows_it(path):
    loader = wrapped(**KINDS["shuffled"])
    batches = iter(loader)
    next(batches)
    midrun.save(path, loader)
    second = next(batches)
    midrun.load(path, loader)
    assert_same(next(batches), second)


def test_a_finished_run_that_is_started_again_does_nothing(path):
    def run():
        state, count = {"data": wrapped(**KINDS["shuffled"])}, 0
        with midrun.Checkpointer(path, every=3) as ckpt:
            state, step = ckpt.resume(state)
            while state["data"].epoch < 2:
                for _ in state["data"]:
                    step, count = step + 1, count + 1
                    ckpt.save(step, state)
            return count, ckpt.save(step, state, force=True)

    assert run() == (6, True)
    before = contents(path)
    assert run() == (0, False) and contents(path) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": 8}, "dataset_length +saved 7, now 8"),
        ({"batch_size": 2}, "batch_size +saved 3, now 2"),
        ({"shuffle": False}, "saved 'RandomSampler', now 'SequentialSampler'"),
        ({"generator": torch.Generator().manual_seed(6)}, "shuffle_seed +saved 5, now 6"),
    ],
)
def test_a_change_that_the_position_depends_on(path, change, message):
    options = KINDS["shuffled"] | {"generator": torch.Generator().manual_seed(5)}
    loader = wrapped(**options)
    with pytest.raises(midrun.StateMismatch, match=f"(?s)nothing was changed.*{message}"):
        through(path, loader, wrapped(**options | change))
    with pytest.raises(midrun.StateMismatch, match=message):
        wrapped(**options | change).load_state_dict(loader.state_dict())


def mark_dataset(worker):
    data.get_worker_info().dataset.size = 70 + worker


class ShowsSize(Augmented):
    def __getitems__(self, indices):
        return [self.size for _ in indices]


def test_worker_init_fn_and_getitems_see_the_users_dataset():
    loader = midrun.resumable(DataLoader(ShowsSize(2), num_workers=2, worker_init_fn=mark_dataset))
    assert torch.cat(list(loader)).tolist() == [70, 71]


class Custom(data.SequentialSampler):
    pass


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: range(3), TypeError),
        (lambda: DataLoader(data.ChainDataset([])), midrun.UnsupportedState),
        (lambda: DataLoader(range(3), sampler=Custom(range(3))), midrun.UnsupportedState),
        (lambda: DataLoader(range(3), num_workers=1, in_order=False), midrun.UnsupportedState),
    ],
)
def test_what_cannot_be_exact_is_refused_at_once(make, error):
    with pytest.raises(error):
        midrun.resumable(make())


def test_another_random_split_is_noticed(path):
    def split(seed):
        torch.manual_seed(seed)
        return midrun.resumable(DataLoader(data.random_split(range(20), [8, 12])[0]))

    through(path, split(0), split(0))
    with pytest.raises(midrun.StateMismatch, match=r"(?s)chosen_indices.*random split seeded"):
        midrun.load(path, split(1))


def test_position_continues_an_enumeration(path):
    loader = wrapped()
    list(itertools.islice(loader, 5))
    loader = through(path, loader, wrapped())
    assert [number for number, _ in enumerate(loader, loader.position)] == [5, 6]
