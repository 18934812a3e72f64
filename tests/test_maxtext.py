"""The calls that MaxText makes, and the files that it writes. jobs/data_job.py has real jobs of many processes."""

import asyncio
import shutil
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from iterators import LOCAL, WAYS, Colocated, OnHost, flat, take
from orbax.checkpoint import v1
from support import ROOT

import midrun
from midrun._distributed import job
from midrun._integrations.maxtext import files
from midrun.grain import GrainCheckpointable, for_restore, for_save

SAMPLES = ROOT / "tests/samples/maxtext"


def shards(count, indices=None, kind="standard", used=False):
    """Iterators over these shards. If `used`, shard `i` has given `5 + i` batches."""
    iterators = {index: LOCAL[kind](index, count) for index in (range(count) if indices is None else indices)}
    for index, iterator in iterators.items():
        take(iterator, (5 + index) * used)
    return [getattr(iterator, "local_iterator", iterator) for iterator in iterators.values()]


def rest(iterators):
    return [flat(iterator) for iterator in iterators]


def save(path, *arguments, **options):
    v1.save_checkpointables(str(path), {"iter": GrainCheckpointable(*arguments, **options)})


def load(path, *arguments, **options):
    v1.load_checkpointables(str(path), {"iter": GrainCheckpointable(*arguments, **options)})


def drive(call):
    """Run both phases of a `save` or a `load`, as Orbax does."""

    async def both():
        await (await call)

    asyncio.run(both())


def created(folder):
    folder.mkdir(parents=True, exist_ok=True)
    return SimpleNamespace(await_creation=mock.AsyncMock(return_value=folder))


def maxtext_files(folder):
    return {file.name: file.read_bytes() for file in folder.glob("process_*")}


@pytest.mark.filterwarnings("ignore:midrun.*process 0's position alone")
@pytest.mark.parametrize(
    ("sample", "kind", "count"),
    [
        ("standard", "standard", 1),
        ("data-loader", "data loader", 1),
        ("elastic", "elastic", 1),
        ("elastic-files", "elastic files", 1),
        ("list", "standard", 2),
    ],
)
def test_the_training_loop_writes_and_reads_what_maxtext_wrote(path, sample, kind, count):
    def wrapped(iterators):
        return [OnHost(each) for each in iterators] if count > 1 else OnHost(*iterators)

    factor, folder = 1 / count if count > 1 else -1.0, path / "5/iter"
    used, ours, theirs = shards(count, kind=kind, used=True), shards(count, kind=kind), shards(count, kind=kind)
    with v1.training.Checkpointer(path) as manager:
        state = {"items": {"w": np.arange(3)}, "iter": for_save(5, wrapped(used), factor)}
        manager.save_checkpointables_async(5, state).result()
        assert maxtext_files(folder) == maxtext_files(SAMPLES / sample) != {}
        manager.load_checkpointables(5, {"iter": for_restore(manager, 5, wrapped(ours), factor)})
        shutil.rmtree(folder)
        shutil.copytree(SAMPLES / sample, folder)
        manager.load_checkpointables(5, {"iter": for_restore(manager, 5, wrapped(theirs), factor)})
    assert rest(ours) == rest(theirs) == rest(used)


@pytest.mark.parametrize("kind", ["standard", "elastic"])
@pytest.mark.parametrize("as_triple", [False, True])
def test_one_iterator_loads_bare_however_it_was_saved(path, kind, as_triple):
    [used], [fresh] = shards(1, kind=kind, used=True), shards(1, kind=kind)
    save(path, [(used, 0, 1)] if as_triple else used)
    assert maxtext_files(path / "iter") == maxtext_files(SAMPLES / kind)
    load(path, fresh)
    assert flat(fresh) == flat(used)


@pytest.mark.parametrize("count", [2, 2.0, np.int64(2)])
def test_triples_write_what_maxtext_wrote(path, count):
    first, second = shards(2, used=True)
    save(path, [(second, 1, count), (first, 0, count)])
    assert maxtext_files(path / "iter") == maxtext_files(SAMPLES / "list")


@pytest.mark.parametrize("writer", ["maxtext", "midrun"])
@pytest.mark.parametrize("index", [[0, 1], [1, 0], [1], 0, 1, None])
def test_each_iterator_takes_the_position_of_its_index(path, writer, index):
    if writer == "midrun":
        drive(GrainCheckpointable([(it, i, 2) for i, it in enumerate(shards(2, used=True))]).save(created(path)))
    indices = index if isinstance(index, list) else [index or 0]
    fresh = shards(2, indices)
    wanted = GrainCheckpointable(
        fresh if isinstance(index, list) else fresh[0], restore_process_index=index, restore_process_count=2
    )
    drive(wanted.load(path if writer == "midrun" else SAMPLES / "list"))
    assert rest(fresh) == rest(shards(2, indices, used=True))


def test_numbered_iterators_in_a_midrun_state(path):
    used, fresh = shards(4, [3, 1], used=True), shards(4, [1, 3])
    midrun.save(path, {"data": GrainCheckpointable([(used[0], 3, 4), (used[1], 1, 4)])})
    midrun.load(path, {"data": GrainCheckpointable(fresh, restore_process_index=[1, 3], restore_process_count=4)})
    assert rest(fresh) == rest(used[::-1])


class Counter:
    """No class of Grain's, with a state in bytes."""

    def __init__(self, count):
        self.count = count

    def get_state(self):
        return b"at %d" % self.count

    def set_state(self, state):
        self.count = int(state[3:])


def test_any_iterator_with_a_state_in_bytes(path):
    save(path, [(Counter(10), 0, 2), (Counter(20), 1, 2)])
    assert maxtext_files(path / "iter") == {"process_0-of-2.json": b"at 10", "process_1-of-2.json": b"at 20"}
    load(path, fresh := [Counter(0), Counter(0)], restore_process_index=[0, 1], restore_process_count=2)
    assert [each.count for each in fresh] == [10, 20]


@pytest.mark.parametrize("factor", [1, 4.0])
def test_a_remote_iterator_needs_no_folder_or_manager_and_ignores_the_factor(path, factor):
    used, fresh, direct = (Colocated(path, 0, 1) for _ in range(3))
    take(used, 2)
    drive(GrainCheckpointable(used, step=7).save(None))
    later = take(used, 3)
    drive(for_save(9, used, factor).save(None))
    drive(for_restore(None, 7, fresh, factor).load(None))
    drive(GrainCheckpointable(direct, step=9).load(None))
    assert take(fresh, 3) == later and take(direct, 3) == take(used, 3)


@pytest.mark.parametrize("factor", [1, 4.0])
@pytest.mark.parametrize("wrapper", [SimpleNamespace, mock.MagicMock])
def test_an_elastic_iterator_needs_no_manager_and_ignores_the_factor(path, wrapper, factor):
    [used], [fresh] = shards(1, kind="elastic", used=True), shards(1, kind="elastic")
    drive(for_save(0, wrapper(local_iterator=used), factor).save(created(path)))
    assert maxtext_files(path) == maxtext_files(SAMPLES / "elastic")
    drive(for_restore(None, 0, wrapper(local_iterator=fresh), factor).load(path))
    assert flat(fresh) == flat(used)


def as_process(rank, size):
    return mock.patch.object(job, "current", return_value=SimpleNamespace(rank=rank, size=size))


def save_on_4_hosts(path, shard_of_rank):
    """Rank 0 comes last, since it waits for the others. Like MaxText's, the hosts that load no data make no call."""
    for rank, index in sorted(shard_of_rank.items(), reverse=True):
        with as_process(rank, 4):
            drive(for_save(5, OnHost(*shards(2, [index], used=True)), 2.0).save(created(path / "5/iter")))


def test_hosts_that_load_data_need_not_be_the_first(path):
    save_on_4_hosts(path, {0: 0, 2: 1})
    assert sorted(maxtext_files(path / "5/iter")) == ["process_0-of-2.json", "process_2-of-2.json"]
    manager, fresh = SimpleNamespace(directory=path), shards(2)
    for rank, iterator in zip([0, 2], fresh, strict=True):
        with as_process(rank, 4):
            drive(for_restore(manager, 5, OnHost(iterator), 2.0).load(path / "5/iter"))
    assert rest(fresh) == rest(shards(2, used=True))
    with pytest.raises(midrun.StateMismatch, match=r"(?s)saved 0, 2; now 1.*restore_process_index"):
        for_restore(manager, 5, fresh := shards(2), 0.5)
    drive(GrainCheckpointable(fresh, restore_process_index=[0, 2], restore_process_count=2).load(path / "5/iter"))
    assert rest(fresh) == rest(shards(2, used=True))


def test_too_few_or_too_many_hosts_save(path, monkeypatch):
    monkeypatch.setattr(files, "TIMEOUT", 0.01)
    with pytest.raises(midrun.CheckpointError, match="only 1 of 2 iterators"):
        save_on_4_hosts(path, {0: 0})
    with pytest.raises(midrun.CheckpointError, match="3 iterators saved to .*, which is for 2"):
        save_on_4_hosts(path, {0: 0, 1: 1, 2: 1})
    with pytest.raises(midrun.StateMismatch, match="3 were saved, each as one of 2"):
        for_restore(SimpleNamespace(directory=path), 5, shards(2), 0.5)


def test_numbers_that_do_not_fit_the_checkpoint_change_nothing(path):
    save(path, shards(2, used=True))
    for index, count, message in [
        ([0, 1], 4, r"saved 2, now 4.*into 2 shards"),
        ([0, 2], 2, r"saved 0, 1; now 2"),
        ([1, 0], 2, r"slice_starts +saved \[1\], now \[0\].*leave its key out"),
    ]:
        wanted = GrainCheckpointable(fresh := shards(2), restore_process_index=index, restore_process_count=count)
        with pytest.raises(ValueError, match=f"(?s){message}"):
            drive(wanted.load(path / "iter"))
        assert rest(fresh) == rest(shards(2))


def test_files_of_two_saves_in_one_folder(path):
    for sample in ("standard", "list"):
        shutil.copytree(SAMPLES / sample, path, dirs_exist_ok=True)
    with pytest.raises(midrun.StateMismatch, match=r"several saves, with the counts \[1, 2\]"):
        drive(GrainCheckpointable(shards(2)).load(path))


A, B = Counter(0), Counter(0)


@pytest.mark.parametrize(
    ("item", "options", "error", "message"),
    [
        ([(A, 0, 2), B], {}, TypeError, "Item 1 of the list is not a triple"),
        ([(A, 0)], {}, TypeError, "Item 0 of the list is not a triple"),
        ([(A, 0, 2), (B, 0, 2)], {}, ValueError, "must differ"),
        ([(A, 1, 2), (B, 2, 2)], {}, ValueError, "from 0 to 1"),
        ([(A, 0, 2), (B, 1, 3)], {}, ValueError, r"counts \[2, 3\]"),
        ([(A, 0, 1.5)], {}, TypeError, "count must be a whole number"),
        ([(A, 0, 1)], {"restore_process_count": 1}, ValueError, "Leave out restore_process_index"),
        ([A, B], {"restore_process_index": [0]}, ValueError, "one index for each"),
        (A, {"restore_process_index": [0, 1]}, ValueError, "one index for each"),
        (A, {"restore_process_index": 0.5}, TypeError, "restore_process_index must be a whole number"),
        (A, {"restore_process_index": -1}, ValueError, "at least 0"),
        (A, {"restore_process_count": 0}, ValueError, "at least 1"),
        (A, {"restore_process_count": 1, "loading_hosts": [0]}, ValueError, "Leave out expansion_factor_real_data"),
    ],
)
def test_bad_numbers_are_refused_at_construction(item, options, error, message):
    with pytest.raises(error, match=message):
        GrainCheckpointable(item, **options)


def maxtext_loader(iterators):
    return SimpleNamespace(data_iterator_list=iterators, data_iterator_index=0, data_iterator=iterators[0])


@pytest.mark.parametrize("way", WAYS)
def test_the_turn_within_a_list(path, way):
    def three():
        return [LOCAL["wrapped"](index, 3) for index in range(3)]

    (save, load), iterator = WAYS[way](path), midrun.grain.RoundRobin(three())
    take(iterator, 5)
    save(5, iterator)
    theirs = load(5, maxtext_loader(three()))
    assert theirs.data_iterator_index == 2 and theirs.data_iterator is theirs.data_iterator_list[2]
    assert [len(flat(each)) for each in load(5, three())] == [28, 28, 30]
    assert flat(load(5, midrun.grain.RoundRobin(three()))) == flat(iterator)
    with pytest.raises(midrun.StateMismatch, match=r"(?s)saved 3, now 2.*a list of 3 iterators"):
        load(5, three()[:2])
    with pytest.raises(midrun.StateMismatch, match=r"slice_starts +saved \[0\], now \[2\]"):
        load(5, three()[::-1])
    with pytest.raises(midrun.StateMismatch, match="saved 'stream', now 'elastic'"):
        load(5, LOCAL["elastic"](0, 1))


def test_a_count_that_maxtext_wrote_as_a_float(path):
    path.mkdir()
    for name, contents in maxtext_files(SAMPLES / "list").items():
        (path / name.replace("of-2", "of-2.0")).write_bytes(contents)
    drive(GrainCheckpointable(fresh := shards(2)).load(path))
    assert rest(fresh) == rest(shards(2, used=True))


def test_what_grain_itself_saved(path):
    iterator = LOCAL["standard"](0, 1)
    take(iterator, 3)
    v1.save_checkpointables(path / "3", {"iter": iterator})
    assert flat(WAYS["orbax"](path)[1](3, LOCAL["standard"](0, 1))) == flat(iterator)


def test_a_damaged_or_missing_file(path):
    save, load = WAYS["orbax"](path)
    save(1, [LOCAL["standard"](index, 2) for index in range(2)])
    (path / "1/iter/midrun_1.json").write_text("{")
    with pytest.raises(midrun.CorruptCheckpoint, match="iterator 1"):
        load(1, [LOCAL["standard"](index, 2) for index in range(2)])
    (path / "1/iter/midrun_1.json").unlink()
    with pytest.raises(ValueError, match="iterator 1 of 2 was not saved"):
        load(1, [LOCAL["standard"](index, 2) for index in range(2)])


@pytest.mark.parametrize(("factor", "error"), [(2, ValueError), ("2", TypeError)])
def test_a_bad_expansion_factor(factor, error):
    with pytest.raises(error, match="expansion_factor_real_data"):
        midrun.grain.for_save(0, LOCAL["standard"](0, 1), factor)
