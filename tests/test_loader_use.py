"""However a loop takes its batches, an unbroken run has the bare loader's, and a resumed one the unbroken run's."""

import functools
import itertools
import queue
import threading
from pathlib import PurePath
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import through
from test_loader import SHUFFLED, events, samples, wrapped
from torch.utils import data
from torch.utils.data import DataLoader

import midrun
from midrun._data.fingerprint import fingerprint, matches


def by_for(a, b, done, note):
    for batch in a:
        note(batch)


def by_len(a, b, done, note):
    batches = iter(a)
    for _ in range(done, len(a)):
        note(next(batches))


def by_islice(a, b, done, note):
    for batch in itertools.islice(a, len(a) - done):
        note(batch)


def by_zip(a, b, done, note):
    for pair in zip(a, b, strict=False):
        note(torch.cat(pair))


def by_zip_longer_first(a, b, done, note):
    by_zip(b, a, done, note)


class Counting(data.IterableDataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        self.given = 0
        return self

    def __next__(self):
        if self.given == self.size:
            raise StopIteration
        self.given += 1
        return self.given


class Stop(Exception):
    pass


@pytest.mark.exhaustive
@pytest.mark.parametrize("other", [6, 10])
@pytest.mark.parametrize("dataset", [range, Counting])
@pytest.mark.parametrize("epoch", [by_for, by_len, by_islice, by_zip, by_zip_longer_first])
def test_each_way_to_take_batches(tmp_path, epoch, dataset, other):
    def loaders():
        return [DataLoader(dataset(size), 2) for size in (6, other)]

    expected, bare = [], loaders()
    for _ in range(3):
        epoch(*bare, 0, lambda batch: expected.append(batch.tolist()))
        expected.append("end")

    def run(folder, stop):
        a, b = map(midrun.resumable, loaders())
        state = {"a": a, "b": b, "seen": []}

        def note(event):
            state["seen"].append(event if isinstance(event, str) else event.tolist())
            if len(state["seen"]) == stop:
                midrun.save(folder, state)
                raise Stop

        if folder.exists():
            midrun.load(folder, state)
        while state["seen"].count("end") < 3:
            epoch(a, b, a.position, note)
            note("end")
        return state["seen"]

    for stop in range(1, len(expected)):
        with pytest.raises(Stop):
            run(tmp_path / str(stop), stop)
        assert run(tmp_path / str(stop), None) == expected


def test_epoch_counts_a_pass_that_was_counted_off():
    loader, sizes = wrapped(**SHUFFLED), []
    while loader.epoch < 3:
        sizes.append(len(list(itertools.islice(loader, len(loader)))))
    assert sizes == [3, 3, 3]


def test_iterators_that_are_kept_do_not_end_each_other():
    loaders = [midrun.resumable(DataLoader(range(size), None)) for size in (1, 3)]
    short, long = [iter(loader) for loader in loaders]
    assert [next(long), *short, *long] == [0, 0, 1, 2]


def test_a_kept_iterator_goes_on_after_a_bad_sample():
    def run(loader):
        batches, seen = iter(loader), []
        for _ in range(4):
            try:
                seen.append(next(batches))
            except ZeroDivisionError:
                seen.append("bad")
        return seen

    bare = DataLoader(range(4), None, collate_fn=lambda n: 1 / (n - 1))
    assert run(midrun.resumable(bare)) == run(bare)


def test_two_iterators_in_turn_are_refused():
    loader = wrapped()
    with pytest.raises(midrun.UnsupportedState, match="Two iterators.*bare DataLoader"):
        for _ in loader:
            list(loader)


TAKEN = 0


class InAGlobal(data.IterableDataset):
    def __init__(self, _):
        global TAKEN
        TAKEN = 0

    def __iter__(self):
        global TAKEN
        while TAKEN < 6:
            TAKEN += 1
            yield TAKEN


class Reads(data.IterableDataset):
    def __init__(self, source, read):
        self.source, self.read = source, read

    def __iter__(self):
        return (self.read(self.source) for _ in range(6))


def from_a_queue(_):
    source = queue.Queue()
    for n in range(6):
        source.put(n)
    return Reads(source, queue.Queue.get_nowait)


def from_a_file(folder):
    (folder / "lines").write_text("a\nb\nc\nd\ne\nf\n")
    return Reads(open(folder / "lines"), lambda file: file.readline())


def from_a_closure(_):
    cursor = []
    return Reads(None, lambda _: cursor.append(0) or len(cursor))


ONE_WAY = {
    "a generator": lambda _: Reads((n for n in range(6)), next),
    "a queue": from_a_queue,
    "a file": from_a_file,
    "a closure": from_a_closure,
    "a global": InAGlobal,
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ONE_WAY)
def test_starting_consumes_nothing_and_a_cursor_that_cannot_be_saved_is_refused(tmp_path, name):
    expected = list(DataLoader(ONE_WAY[name](tmp_path), None))
    loader = midrun.resumable(DataLoader(ONE_WAY[name](tmp_path), None))
    assert list(itertools.islice(loader, 6)) == expected
    with pytest.raises(midrun.UnsupportedState, match="start over in __iter__"):
        midrun.save(tmp_path / "ckpt", loader)


def test_starting_does_not_change_a_map_style_dataset():
    loader = wrapped(batch_size=3)
    list(loader)
    assert loader.dataset.loaded == list(range(7))


def test_a_cursor_in_another_object_is_saved(path):
    def take(cursor):
        cursor.deep[0].at += 1
        return cursor.deep[0].at

    def make():
        return midrun.resumable(DataLoader(Reads(SimpleNamespace(deep=[SimpleNamespace(at=0)]), take), None))

    loader = make()
    assert list(itertools.islice(events(loader), 8)) == [1, 2, 3, 4, 5, 6, "end", 7]
    assert list(through(path, loader, make())) == [8, 9, 10, 11, 12]


class Hardest(data.Sampler):
    def __init__(self, losses):
        self.losses = losses

    def __iter__(self):
        return iter(sorted(range(8), key=lambda n: float(self.losses[n][0])))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "losses",
    [
        lambda: np.zeros((9_000_000, 1)),
        lambda: torch.zeros(8, 1, dtype=torch.bfloat16),
        lambda: {n: [0] for n in range(20_000)},
    ],
)
def test_a_samplers_state_of_any_size(path, losses):
    sampler = Hardest(losses())
    loader, fresh = (midrun.resumable(DataLoader(range(8), 8, sampler=each)) for each in (sampler, Hardest(losses())))
    sampler.losses[3][0] = -1
    assert samples(through(path, loader, fresh))[0] == 3


def test_a_sampler_whose_state_cannot_be_saved_is_refused(path):
    class Replaces(data.Sampler):
        state = PurePath("a")

        def __iter__(self):
            self.state /= "a"
            return iter(range(len(self.state.parts), 20))

    loader = midrun.resumable(DataLoader(range(20), 9, sampler=Replaces()))
    list(itertools.islice(events(loader), 4))
    with pytest.raises(midrun.UnsupportedState, match="keep its state as numbers"):
        midrun.save(path, loader)


class Files(data.Dataset):
    def __init__(self, files):
        self.files = files

    def __len__(self):
        return len(self.files)


@pytest.mark.parametrize("record", [str, PurePath, lambda file: (file, 0), lambda file: {"path": file}])
def test_files_in_another_order_are_refused_and_moved_ones_are_not(path, record):
    def make(folder, order):
        return midrun.resumable(DataLoader(data.ConcatDataset([Files([record(f"{folder}/{n}.jpg") for n in order])])))

    through(path, make("/data", "bca"), make("/scratch/copy", "bca"))
    with pytest.raises(midrun.StateMismatch, match="another order"):
        midrun.load(path, make("/data", "abc"))


def test_a_prefetcher_on_a_thread_is_refused(path):
    loader = wrapped()
    batches = iter(loader)
    (thread := threading.Thread(target=next, args=(batches,))).start()
    thread.join()
    with pytest.raises(midrun.UnsupportedState, match="another thread.*num_workers"):
        midrun.save(path, loader)


def one_ahead(loader):
    batches = iter(loader)
    held = next(batches)
    for batch in batches:
        yield held
        held = batch


@pytest.mark.parametrize("around", [one_ahead, lambda loader: [next(iter(loader)), loader][1]])
def test_a_prefetcher_or_a_peek_in_the_loop_is_noticed(path, around):
    with midrun.Checkpointer(path, every=5) as ckpt, pytest.warns(UserWarning, match="2 batches.*prefetcher or a peek"):
        loader, _ = ckpt.resume(wrapped())
        for step, _ in enumerate(around(loader), 1):
            ckpt.save(step, loader)


def test_a_batch_is_compared_at_any_depth_and_format_1s_fingerprints_match():
    def deep(value):
        return functools.reduce(lambda inner, _: [inner], range(20), value)

    assert not matches(deep(1), fingerprint(deep(2)))
    assert matches(deep(1), ("2d06800538d394c2", 0))


def test_steps_that_count_from_zero_are_no_prefetcher(path):
    with midrun.Checkpointer(path, every=5) as ckpt:
        loader, _ = ckpt.resume(wrapped())
        assert sum(ckpt.save(step, loader) for step, _ in enumerate(loader)) == 2


def test_a_large_array_is_neither_changed_nor_left_read_only():
    whole = np.zeros(80 << 20, "uint8")
    views = SimpleNamespace(part=whole[:-1], whole=whole)
    loader = midrun.resumable(
        DataLoader(Reads(views, lambda views: np.add(views.part[:1], 1, out=views.part[:1])[0]), None)
    )
    assert [int(each) for each in loader] == [1, 2, 3, 4, 5, 6] and views.part.flags.writeable


def test_grain_files_in_another_order(path):
    import grain

    def make(order):
        return iter(grain.MapDataset.source([f"{n}.jpg" for n in order]).to_iter_dataset())

    through(path, make("bca"), make("bca"))
    with pytest.raises(midrun.StateMismatch, match="file_orders"):
        midrun.load(path, make("abc"))


def test_itertools_cycle_is_refused(path):
    next(itertools.cycle(loader := wrapped()))
    with pytest.raises(midrun.UnsupportedState, match="itertools.cycle.*yield from"):
        midrun.save(path, loader)


@pytest.mark.filterwarnings("ignore:.*prefetcher or a peek")
def test_steps_of_uneven_size_are_never_refused(path):
    for stop in (1, 34, 40):
        with midrun.Checkpointer(path, every=1 if stop == 1 else stop) as ckpt:
            loader, step = ckpt.resume(midrun.resumable(DataLoader(range(10))))
            while step < stop:
                for number, _ in enumerate(loader, loader.position + 1):
                    if number in (4, 8, 10):
                        ckpt.save(step := step + 1, loader)
                    if step == stop:
                        break
    assert ckpt.steps() == [1, 34, 40]


def test_a_restart_that_takes_ahead_again_is_refused(path):
    def start(around, stop):
        with midrun.Checkpointer(path, every=2) as ckpt:
            loader, done = ckpt.resume(midrun.resumable(DataLoader(range(99))))
            for step, _ in zip(range(done + 1, stop + 1), around(loader), strict=False):
                ckpt.save(step, loader)
        return ckpt.steps()[-1]

    with pytest.warns(UserWarning, match="prefetcher or a peek"):
        start(one_ahead, 30)
    with pytest.raises(midrun.UnsupportedState, match="skip batches; nothing was saved"):
        start(one_ahead, 34)
    assert start(iter, 34) == 34  # the advice works, and a first step that was special only once is no obstacle


class Shards(data.IterableDataset):
    """Its state forgets the shard, which no trial of the first batches shows."""

    row = 0

    def __iter__(self):
        for shard in range(3):
            while self.row < 6:
                self.row += 1
                yield shard * 10 + self.row
            self.row = 0

    def state_dict(self):
        return {"row": self.row}

    def load_state_dict(self, state):
        self.row = state["row"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("stop", [6, 7, 9, 14])
def test_a_state_dict_that_goes_wrong_late_is_passed_over(path, workers, stop):
    def make():
        return midrun.resumable(DataLoader(Shards(), None, num_workers=workers))

    first = make()
    seen = list(itertools.islice(first, stop))
    assert seen + list(through(path, first, make())) == list(Shards())


def test_a_stream_whose_later_contents_have_changed_is_pointed_out(path):
    class Listed(data.IterableDataset):
        def __init__(self, *items):
            self.items = items

        def __iter__(self):
            return iter(self.items)

    first = midrun.resumable(DataLoader(Listed(0, 1, 2, 3), None))
    list(itertools.islice(first, 3))
    resumed = through(path, first, midrun.resumable(DataLoader(Listed(0, 9, 1, 2, 3), None)))
    with pytest.warns(UserWarning, match="last batch before the save came out differently"):
        next(iter(resumed))
