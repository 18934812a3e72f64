"""`resumable`."""

import itertools
import random

import numpy as np
import pytest
import torch
from loaders import (
    KINDS,
    LIKE_THE_BARE_LOADER,
    Augmented,
    Counted,
    Forgetful,
    Shuffler,
    Stream,
    hugging_face,
)
from support import assert_same, contents, through
from torch.utils import data
from torch.utils.data import DataLoader

import midrun
from midrun._data.fingerprint import fingerprint


def wrapped(seed=0, size=7, **options):
    torch.manual_seed(seed)
    return midrun.resumable(DataLoader(Augmented(size), **options))


def of_kind(kind, seed=0):
    torch.manual_seed(seed)
    return midrun.resumable(KINDS[kind]())


def events(loader, epochs=3):
    """Each batch, and "end" where end-of-epoch code would run."""
    while loader.epoch < epochs:
        yield from loader
        yield "end"


SHUFFLED = {"batch_size": 3, "shuffle": True}


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:midrun. the state_dict of (IterableDataset|Forgetful)")
@pytest.mark.parametrize("kind", KINDS)
def test_stopped_at_every_position_of_three_epochs(tmp_path, kind):
    loader, expected = of_kind(kind), []
    for event in itertools.chain([None], events(loader)):
        expected.append(event)
        midrun.save(tmp_path / str(len(expected)), {"data": loader})
    assert len(expected) >= 1 + 3 * 3
    assert_same(list(events(of_kind(kind))), expected[1:])
    for stop in range(1, len(expected) + 1):
        fresh = midrun.load(tmp_path / str(stop), {"data": of_kind(kind, seed=1)})["data"]
        assert_same(list(events(fresh)), expected[stop:])
    # A resumed loader saves as well as the first; and a used one can be set back.
    fresh = midrun.load(tmp_path / "2", {"data": of_kind(kind, seed=1)})["data"]
    list(itertools.islice(events(fresh), 3))
    assert_same(list(events(through(tmp_path / "again", fresh, loader))), expected[5:])


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", LIKE_THE_BARE_LOADER)
def test_the_samples_are_those_of_the_bare_loader(kind):
    bare, loader = KINDS[kind](), of_kind(kind)
    for epoch in range(3):
        for part in (bare.sampler, bare.batch_sampler, bare.dataset):
            getattr(part, "set_epoch", int)(epoch)
        assert [indices(batch) for batch in loader] == [indices(batch) for batch in bare]


def indices(batch):
    return (batch["n"] if isinstance(batch, dict) else batch[..., 0].long()).tolist()


def test_each_epoch_has_every_sample_once_with_new_order_and_noise():
    loader = wrapped(size=50, batch_size=8, shuffle=True)
    first, second = torch.cat(list(loader)), torch.cat(list(loader))
    assert sorted(first[:, 0].tolist()) == sorted(second[:, 0].tolist()) == list(range(50))
    assert not torch.equal(first[:, 0], second[:, 0])
    assert len(torch.cat([first, second])[:, 1:].round(decimals=6).unique()) > 295


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"num_workers": 1, "multiprocessing_context": "spawn"}])
def test_workers_do_not_change_the_batches(options):
    assert_same(list(wrapped(**SHUFFLED, **options)), list(wrapped(**SHUFFLED)))


def test_two_loaders_shuffle_differently():
    a, b = (midrun.resumable(DataLoader(range(50), batch_size=50, shuffle=True)) for _ in range(2))
    assert not torch.equal(*a, *b)


@pytest.mark.parametrize("kind", ["shuffled", "workers", "lazy sampler", "stream", "stream, workers"])
def test_iterating_leaves_the_global_generators_alone(kind):
    loader = of_kind(kind)
    np.random.seed(0)
    np.random.randn(), random.gauss()  # each leaves one cached
    before = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    list(loader)
    assert_same((random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()), before)


def test_a_resume_loads_no_skipped_sample(path):
    loader = wrapped(size=1000, batch_size=10, shuffle=True)
    list(itertools.islice(loader, 90))
    fresh = through(path, loader, wrapped(size=1000, batch_size=10, shuffle=True))
    assert_same(next(iter(fresh)), next(iter(loader)))
    assert len(fresh.dataset.loaded) == 10


@pytest.mark.parametrize("kind", ["shuffled", "persistent", "custom sampler", "stream, workers"])
def test_after_break_the_pass_continues(kind):
    expected, loader = list(of_kind(kind)), of_kind(kind)
    assert_same([next(iter(loader)) for _ in expected], expected)
    assert loader.epoch == 0 and len(list(loader)) == len(expected) and loader.epoch == 2


def test_an_iterator_from_before_the_load_follows_it(path):
    loader = wrapped(**SHUFFLED)
    batches = iter(loader)
    next(batches)
    midrun.save(path, loader)
    second = next(batches)
    midrun.load(path, loader)
    assert_same(next(batches), second)


def test_a_finished_run_that_is_started_again_does_nothing(path):
    def run():
        state, count = {"data": wrapped(**SHUFFLED)}, 0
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
        ({"shuffle": False}, "saved 'shuffled', now 'in order'"),
        ({"generator": torch.Generator().manual_seed(6)}, "shuffle_seed +saved 5, now 6"),
    ],
)
def test_a_change_that_the_position_depends_on(path, change, message):
    options = SHUFFLED | {"generator": torch.Generator().manual_seed(5)}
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


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: range(3), TypeError),
        (lambda: DataLoader(data.datapipes.iter.IterableWrapper([1])), midrun.UnsupportedState),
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


def sharded(rank, count, batch_size, size=23, workers=0, **options):
    sampler = data.DistributedSampler(range(size), count, rank, seed=4, **options)
    return midrun.resumable(DataLoader(range(size), batch_size, sampler=sampler, num_workers=workers))


def samples(batches):
    return [index for batch in batches for index in batch.tolist()]


@pytest.mark.exhaustive
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("before", "after"), [((4, 2), (2, 3)), ((2, 3), (3, 1)), ((1, 5), (4, 2)), ((3, 2), (3, 4))])
def test_another_count_or_batch_size_sees_each_remaining_sample_once(path, before, after, shuffle, drop_last):
    options = {"shuffle": shuffle, "drop_last": drop_last}
    for stop in range(23 // (before[0] * before[1]) + 1):
        old = [sharded(rank, *before, **options) for rank in range(before[0])]
        seen = [index for loader in old for index in samples(itertools.islice(loader, stop))]
        new = [through(path, old[0], sharded(rank, *after, **options)) for rank in range(after[0])]
        rest = [samples(loader) for loader in new]
        assert len(set(map(len, rest))) == 1
        left, everything = 23 - len(seen), seen + sum(rest, [])  # noqa: RUF017
        if drop_last:
            assert len(set(everything)) == len(everything) == 23 - left % after[0]
        else:
            assert set(everything) == set(range(23)) and len(everything) == 23 + -left % after[0]
        assert samples(new[0]) == list(data.DistributedSampler(range(23), after[0], 0, seed=5, **options))


def test_between_shuffle_and_a_distributed_sampler(path):
    alone = midrun.resumable(DataLoader(range(23), 3, shuffle=True))
    seen = samples(itertools.islice(alone, 3))
    pair = [through(path, alone, sharded(rank, 2, 2)) for rank in range(2)]
    seen += [index for loader in pair for index in next(iter(loader)).tolist()]
    seen += samples(through(path, pair[1], midrun.resumable(DataLoader(range(23), 4, shuffle=True, num_workers=1))))
    assert sorted(seen) == list(range(23))


@pytest.mark.parametrize("sampler", [lambda: Shuffler(20), lambda: data.SubsetRandomSampler(range(20))])
def test_another_batch_size_with_other_samplers(path, sampler):
    loader = midrun.resumable(DataLoader(range(20), 3, sampler=sampler()))
    seen = samples(itertools.islice(loader, 3))
    assert seen + samples(through(path, loader, midrun.resumable(DataLoader(range(20), 4, sampler=sampler())))) == (
        seen + samples(loader)
    )


def test_set_epoch_is_harmless_and_ranks_get_other_noise():
    def noise(rank, call):
        torch.manual_seed(0)
        loader = midrun.resumable(DataLoader(Augmented(8), 2, sampler=data.DistributedSampler(range(8), 2, rank)))
        call(loader.sampler)
        return torch.cat(list(loader))

    assert_same(noise(0, lambda sampler: sampler.set_epoch(7)), noise(0, id))
    assert not torch.isin(noise(0, id), noise(1, id)).any()


def test_a_stream_with_a_state_is_not_replayed(path):
    def make():
        return midrun.resumable(DataLoader(Counted(1000), 10))

    loader = make()
    list(itertools.islice(loader, 90))
    fresh, Counted.reads = through(path, loader, make()), 0
    assert indices(next(iter(fresh))) == list(range(900, 910))
    assert Counted.reads == 20  # this batch, and the one before it, which confirms the state


@pytest.mark.parametrize("dataset", [Forgetful, lambda: hugging_face(shuffled=True)])
def test_a_state_that_loses_samples_is_pointed_out_once(path, dataset):
    loader = midrun.resumable(DataLoader(dataset(), 2))
    next(iter(loader))
    with pytest.warns(UserWarning, match="does not bring back the same batches.*reads the pass again"):
        midrun.save(path, loader)
    midrun.save(path, loader, overwrite=True)


class Unseeded(data.IterableDataset):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(50).tolist())


class OneShot(data.IterableDataset):
    def __init__(self):
        self.items = iter(range(50))

    def __iter__(self):
        return self.items


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DataLoader(Unseeded(), 8), "dataset Unseeded, whose first batch came out differently"),
        (lambda: DataLoader(OneShot(), 8, num_workers=1), "dataset OneShot.*start over in __iter__"),
        (lambda: DataLoader(range(50), 8, sampler=iter(range(50))), "sampler range_iterator, which gave other"),
        (lambda: DataLoader(range(50), 8, sampler=type("Odd", (), {"__iter__": Unseeded.__iter__})()), "sampler Odd"),
    ],
)
def test_what_cannot_be_resumed_says_so_at_the_first_save(path, make, message):
    loader = midrun.resumable(make())
    next(iter(loader))
    for save in (lambda: midrun.save(path, {"data": loader}), loader.state_dict):
        with pytest.raises(midrun.UnsupportedState, match=message):
            save()
    assert not path.exists()


def test_unseeded_augmentation_warns_at_the_first_save(path):
    loader = midrun.resumable(DataLoader(range(9), 3, collate_fn=lambda _: np.random.default_rng().random(3)))
    next(iter(loader))
    with pytest.warns(UserWarning, match="right samples, but not with the same bits"):
        midrun.save(path, loader)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"num_workers": 1}, "workers +saved 0, now 1"), ({"batch_size": 2}, "batch_size +saved 3, now 2")],
)
def test_a_stream_keeps_its_layout(path, change, message):
    with pytest.raises(midrun.StateMismatch, match=message):
        through(path, *(midrun.resumable(DataLoader(Stream(), **{"batch_size": 3} | o)) for o in ({}, change)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda seed: DataLoader(Stream(seed=seed), 3), "does not give the 2 batches"),
        (lambda seed: DataLoader(range(9), 3, sampler=Shuffler(9, seed)), "first 6 indices of epoch 0 are not"),
    ],
)
def test_a_replay_that_gives_other_data_is_refused(path, make, message):
    loader = midrun.resumable(make(0))
    list(itertools.islice(loader, 2))
    with pytest.raises(midrun.StateMismatch, match=message):
        next(iter(through(path, loader, midrun.resumable(make(1)))))


def test_a_bare_stateful_loader_is_refused(path):
    with pytest.raises(midrun.UnsupportedState, match=r"midrun.resumable\(loader\)"):
        midrun.save(path, KINDS["torchdata"]())


@pytest.mark.exhaustive
def test_a_stream_in_spawned_workers(path):
    def make():
        options = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
        return midrun.resumable(DataLoader(Stream(), 3, **options))

    loader = make()
    list(itertools.islice(events(loader), 6))
    assert_same(list(events(through(path, loader, make()))), list(events(loader)))


def seed_alike(worker):
    random.seed(0)


class ShufflesThenSplits(data.IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(20), 20)[data.get_worker_info().id :: 2])


def test_generators_that_workers_seed_alike_stay_alike():
    loader = midrun.resumable(DataLoader(ShufflesThenSplits(), 3, num_workers=2, worker_init_fn=seed_alike))
    assert sorted(samples(loader)) == list(range(20))


@pytest.mark.parametrize("kind", ["custom sampler", "stream", "stateful stream"])
def test_after_an_error_the_same_batch_is_tried_again(kind, monkeypatch):
    expected, loader = list(of_kind(kind)), of_kind(kind)
    first = next(iter(loader))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(random, "random", lambda: 1 / 0)
        next(iter(loader))
    assert_same([first, *loader], expected)


def curriculum(kind):
    """A loader, and what the loop does to it after each batch and after each pass."""
    torch.manual_seed(0)
    subset, listed = data.Subset(Augmented(20), [0, 1, 2, 3]), [3, 2, 1, 0]
    weighted = data.WeightedRandomSampler(torch.ones(7), 6)
    loader = {
        "weights": lambda: DataLoader(Augmented(), 2, sampler=weighted),
        "list": lambda: DataLoader(Augmented(20), 2, sampler=listed),
        "subset": lambda: DataLoader(subset, 2, shuffle=True),
        "batch size": lambda: DataLoader(Augmented(), 2),
    }[kind]()

    def after(event, epoch):
        if not isinstance(event, str):
            weighted.weights[int(event[0, 0]) % 7] *= 0.1
        elif kind == "batch size":
            loader.batch_sampler.batch_size += 1
        else:
            listed.extend([4 + epoch, 9 + epoch])
            subset.indices = [*subset.indices, 4 + epoch, 9 + epoch]

    return midrun.resumable(loader), after


def trained(loader, after, limit=None):
    seen = []
    for event in itertools.islice(events(loader), limit):
        seen.append(event)
        after(event, loader.epoch)
    return seen


@pytest.mark.parametrize("kind", ["weights", "list", "subset", "batch size"])
def test_a_curriculum_over_torchs_own_classes(tmp_path, kind):
    expected = trained(*curriculum(kind))
    assert kind != "batch size" or [len(batch) for batch in expected[5:8]] == [3, 3, 1]
    for stop in range(len(expected)):
        (loader, after), (fresh, fresh_after) = curriculum(kind), curriculum(kind)
        trained(loader, after, stop)
        assert_same(trained(through(tmp_path / str(stop), loader, fresh), fresh_after), expected[stop:])


def test_other_weights_are_refused(path):
    one, other = (wrapped(sampler=data.WeightedRandomSampler([1, n], 5)) for n in (1, 2))
    with pytest.raises(midrun.StateMismatch, match="chosen_indices"):
        through(path, one, other)


class SharesWithTheLoop(data.IterableDataset):
    """As a sampler or as a dataset."""

    def __init__(self):
        self.model, self.generator, self.scores = torch.nn.BatchNorm1d(1), np.random.default_rng(0), np.zeros(7)

    def __iter__(self):
        yield from self.generator.permutation(7).tolist()


class SharesAndCounts(SharesWithTheLoop):
    def __init__(self):
        super().__init__()
        self.order, self.given = random.Random(0), 0

    def __iter__(self):
        for index in self.order.sample(range(7), 7)[self.given :]:
            self.given += 1
            yield index
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("role", ["sampler", "stream", "stateful stream"])
def test_a_resume_does_not_rewind_what_the_loop_shares(path, role, workers):
    def build():
        torch.manual_seed(0)
        shared = SharesAndCounts() if role == "stateful stream" else SharesWithTheLoop()
        source = {"dataset": range(7), "sampler": shared} if role == "sampler" else {"dataset": shared}
        loader, drawn = midrun.resumable(DataLoader(batch_size=2, num_workers=workers, **source)), []

        def after(event, epoch):
            shared.model(torch.tensor([[1.0], [2.0]]))
            shared.scores[epoch] += shared.generator.random()
            drawn.append([shared.scores.copy(), shared.model.running_mean.clone()])

        return {"model": shared.model, "data": loader}, after, drawn

    (state, after, drawn), (fresh, fresh_after, fresh_drawn) = build(), build()
    trained(state["data"], after, 2)
    through(path, state, fresh)
    assert_same(trained(fresh["data"], fresh_after), trained(state["data"], after))
    assert_same(fresh_drawn, drawn[2:])


def test_a_sampler_that_is_changed_later_in_a_pass_is_refused(tmp_path):
    sampler = Shuffler(20)
    loader = wrapped(size=20, sampler=sampler)
    next(iter(loader))
    midrun.save(tmp_path / "early", loader)
    sampler.order.reverse()
    list(itertools.islice(loader, 5))
    with pytest.raises(midrun.UnsupportedState, match="only between passes"):
        midrun.save(tmp_path / "late", loader)


class ForwardsState(data.IterableDataset):
    """With no `set_epoch`, Hugging Face applies a loaded state to every pass."""

    def __init__(self):
        self.inner = hugging_face()

    def __iter__(self):
        return iter(self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def test_a_loaded_state_that_would_outlast_its_pass(path):
    loader, fresh = (midrun.resumable(DataLoader(ForwardsState(), 2)) for _ in range(2))
    next(iter(loader))
    with pytest.warns(UserWarning, match="outlasts its pass"):
        through(path, loader, fresh)
    assert_same(list(events(fresh)), list(events(loader)))


class SplitsByInitialSeed(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        yield from random.Random(torch.initial_seed() - worker.id).sample(range(20), 20)[worker.id :: 2]


def test_workers_can_derive_a_common_order_from_their_seeds():
    assert sorted(samples for samples in midrun.resumable(DataLoader(SplitsByInitialSeed(), None, num_workers=2))) == [
        *range(20)
    ]


def test_fingerprints_are_format():
    assert fingerprint({"a": torch.arange(3), "b": ["x", np.ones(2)]}) == ("ddf7ed5489c75c37", 6.0)
