"""Grain iterators placed directly in the state."""

import grain
import pytest
from absl import flags
from support import assert_same, through

import midrun

# Grain's worker processes read flags.
flags.FLAGS.mark_as_parsed()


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
