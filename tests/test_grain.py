"""Grain iterators on one process, in a midrun state and through Orbax. jobs/data_job.py has those on many."""

import json

import grain
import pytest
from iterators import LOCAL, SIZE, WAYS, Colocated, Slow, elastic, files, flat, shard, take
from orbax.checkpoint import v1
from support import assert_same, python, through

import midrun


def dataset(size=10, seed=1, batch=3, epochs=2):
    source = grain.MapDataset.range(size).seed(seed).shuffle().repeat(epochs)
    return source.random_map(lambda x, rng: x + rng.random()).batch(batch)


def loader(size=10, seed=1):
    sampler = grain.samplers.IndexSampler(size, shuffle=True, num_epochs=1, seed=seed)
    return grain.DataLoader(data_source=grain.sources.RangeDataSource(0, size, 1), sampler=sampler)


KINDS = {
    "map": dataset,
    "filtered": lambda **o: dataset(**o).to_iter_dataset().filter(lambda x: x[0] > 2).map(abs),
    "threads": lambda **o: grain.experimental.ThreadPrefetchIterDataset(
        dataset(**o).to_iter_dataset(), prefetch_buffer_size=2
    ),
    "mixed": lambda **o: grain.IterDataset.mix(
        [dataset(**o).to_iter_dataset(), dataset(size=20, seed=9).to_iter_dataset()]
    ),
    "loader": loader,
}


@pytest.mark.parametrize("kind", KINDS)
def test_stopped_at_every_position(path, kind):
    expected, iterator = list(iter(KINDS[kind]())), iter(KINDS[kind]())
    for stop in range(len(expected) + 1):
        fresh = iter(KINDS[kind]())
        assert through(path, {"data": iterator}, {"data": fresh})["data"] is fresh
        assert_same(list(fresh), expected[stop:])
        next(iterator, None)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("change", "message"), [({"size": 11}, "saved .*10.*, now .*11"), ({"seed": 2}, "seed.*, now ")]
)
def test_another_length_or_seed_is_an_error_with_both_values(path, kind, change, message):
    with pytest.raises(midrun.StateMismatch, match=message):
        through(path, iter(KINDS[kind]()), iter(KINDS[kind](**change)))


@pytest.mark.exhaustive
def test_worker_processes(path):
    def make(workers=2, **options):
        return iter(dataset(**options).to_iter_dataset().mp_prefetch(grain.MultiprocessingOptions(num_workers=workers)))

    iterator = make()
    for _ in range(3):
        next(iterator)
    assert_same(list(through(path, iterator, make())), list(iterator))
    for change, message in [({"workers": 1}, r"saved \[2\], now \[1\]"), ({"size": 12}, r"saved \[10\], now \[12\]")]:
        with pytest.raises(midrun.StateMismatch, match=message):
            midrun.load(path, make(**change))


def test_more_epochs_are_no_mismatch(path):
    iterator = iter(dataset())
    next(iterator)
    assert len(list(through(path, iterator, iter(dataset(epochs=3))))) == 9


def test_a_dataset_is_not_a_position(path):
    with pytest.raises(midrun.UnsupportedState, match=r"put iter\(it\) in the state"):
        midrun.save(path, {"data": dataset()})


@pytest.fixture(params=WAYS)
def way(request, path):
    return WAYS[request.param](path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", LOCAL)
def test_each_case_in_each_way(way, kind):
    (save, load), iterator = way, LOCAL[kind](0, 1)
    seen = take(iterator, 5)
    save(5, iterator)
    rest = flat(iterator)
    assert flat(load(5, LOCAL[kind](0, 1))) == rest and sorted(seen + rest) == list(range(SIZE))


@pytest.mark.parametrize("kind", [Colocated, Slow])
def test_a_remote_iterator(way, tmp_path, kind):
    (save, load), iterator = way, kind(tmp_path / "remote", 0, 1)
    take(iterator, 5)
    save(7, iterator)
    assert json.loads((tmp_path / "remote.7.0").read_text()) == {"next_index": 5}
    assert take(load(7, kind(tmp_path / "remote", 0, 1)), 3) == take(iterator, 3)


@pytest.mark.parametrize("remote", [False, True])
def test_the_position_is_the_one_at_the_call(tmp_path, remote):
    def make():
        return Slow(tmp_path / "remote", 0, 1) if remote else LOCAL["standard"](0, 1)

    iterator = make()
    take(iterator, 2)
    saving = v1.save_checkpointables_async(tmp_path / "3", {"iter": midrun.grain.for_save(3, iterator, -1)})
    later = take(iterator, 5)
    saving.result()
    with midrun.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(4, {"data": iterator})
        last = take(iterator, 5)
    assert take(WAYS["orbax"](tmp_path)[1](3, make()), 5) == later
    assert take(midrun.Checkpointer(tmp_path / "run").resume({"data": make()})[0]["data"], 5) == last


def test_a_remote_save_that_fails_or_is_refused_loses_nothing(tmp_path, path):
    with pytest.raises(midrun.CheckpointError, match="No such file"), midrun.Checkpointer(path) as ckpt:
        ckpt.save(1, Slow(tmp_path / "absent/remote", 0, 1))
    iterator = Slow(tmp_path / "remote", 0, 1)
    with midrun.Checkpointer(path) as ckpt:
        assert ckpt.steps() == []
        ckpt.save(1, iterator)
    take(iterator, 1)
    with pytest.raises(FileExistsError):
        midrun.Checkpointer(path).save(1, iterator)
    assert json.loads((tmp_path / "remote.1.0").read_text()) == {"next_index": 0}
    with pytest.raises(midrun.UnsupportedState, match="files its position by step"):
        midrun.save(tmp_path / "alone", iterator)


def test_a_buffer_after_the_interleave_keeps_the_shard_count(path):
    def make(count):
        return elastic(grain.experimental.WindowShuffleIterDataset(files(), window_size=8, seed=0), 0, count)

    iterator = make(1)
    take(iterator, 3)
    assert flat(through(path, iterator, make(1))) == flat(iterator)
    with pytest.raises(midrun.StateMismatch, match=r"(?s)shard_count +saved 1, now 2.*would lose"):
        midrun.load(path, make(2))


class Anonymous:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index


def test_what_cannot_be_resumed_says_so_at_the_first_save(way):
    loader = grain.DataLoader(data_source=Anonymous(), sampler=grain.samplers.IndexSampler(4))
    with pytest.raises(midrun.UnsupportedState, match="give its class a __repr__"):
        way[0](1, iter(loader))
    with pytest.raises(midrun.UnsupportedState, match=r"iter\(it\)"):
        way[0](2, shard(0, 1))


@pytest.mark.processes
def test_no_orbax_is_needed(path):
    python(
        """
        import sys
        sys.modules["orbax"] = sys.modules["orbax.checkpoint"] = None
        import grain, midrun
        def make():
            return midrun.grain.RoundRobin(iter(grain.MapDataset.range(9)[i::2].to_iter_dataset()) for i in range(2))
        first = make()
        next(first)
        midrun.save(sys.argv[1], first)
        assert list(midrun.load(sys.argv[1], make())) == list(range(1, 9))
        """,
        path,
    )


def _range(seed=0):
    return grain.MapDataset.range(10).shuffle(seed)


@pytest.mark.parametrize(
    ("make", "fact"),
    [
        (
            lambda n: grain.experimental.WindowShuffleIterDataset(_range().to_iter_dataset(), window_size=4, seed=n),
            "seeds",
        ),
        (lambda n: _range().random_map(lambda x, rng: x, seed=n), "seeds"),
        (lambda n: _range().to_iter_dataset().random_map(lambda x, rng: x, seed=n), "seeds"),
        (lambda n: grain.MapDataset.mix([_range(n), _range(3 - n)]), "seeds"),
        (lambda n: grain.MapDataset.mix([_range(), _range()], [1, n]), "mix_weights"),
        (lambda n: grain.IterDataset.mix([_range().to_iter_dataset() for _ in "ab"], [1, n]), "mix_weights"),
    ],
)
def test_another_seed_or_weight_in_any_stage(path, make, fact):
    iterator = iter(make(1))
    next(iterator)
    assert list(through(path, iterator, iter(make(1)))) == list(iterator)
    with pytest.raises(midrun.StateMismatch, match=fact):
        midrun.load(path, iter(make(2)))


def test_files_in_another_order_are_not_split_anew(path):
    def make(seed, count):
        names = grain.MapDataset.range(4).shuffle(seed)
        shards = names.map(lambda n: grain.MapDataset.range(n * 8, n * 8 + 8).to_iter_dataset())
        return elastic(grain.experimental.InterleaveIterDataset(shards, cycle_length=1), 0, count)

    through(path, make(0, 1), make(0, 2))
    with pytest.raises(midrun.StateMismatch, match="seeds"):
        midrun.load(path, make(1, 2))
