"""What the loop does to a large dataset, and at the top of an epoch."""

import collections
import dataclasses
import gc
import multiprocessing
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from exactness import assert_resumes, start
from torch.utils import data

import midrun


class Labelled(data.Dataset):
    def __init__(self, labels, read):
        self.labels, self.read = labels, read

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return index + float(self.read(self.labels))


class Streamed(data.IterableDataset):
    def __init__(self, labels, read):
        self.labels, self.read = labels, read

    def __iter__(self):
        return (index + float(self.read(self.labels)) for index in range(64))


def relabelling(kind, make, key=None):
    """Each step changes one label that no sample of the container has."""

    def build():
        labels = make()
        loader = midrun.resumable(data.DataLoader(kind(labels, lambda each: each[7][key] if key else each[7]), 2))
        batches = iter(loader)

        def train(state, step):
            batch = next(batches).tolist()
            (labels[7] if key else labels)[key or 7] += step
            return batch

        return {"data": loader}, train

    return build


LABELS = {
    "list": (lambda: [0] * 50_000,),
    "dict": (lambda: dict.fromkeys(range(5000), 0),),
    "array": (lambda: np.zeros(1_000_000),),
    "tensor": (lambda: torch.zeros(3_000_000),),
    "records": (lambda: [{"label": 0} for _ in range(3000)], "label"),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [Labelled, Streamed])
@pytest.mark.parametrize("labels", LABELS)
def test_one_changed_label_among_many_is_saved(path, kind, labels):
    assert_resumes(path, relabelling(kind, *LABELS[labels]), stops=(1, 3, 5))


@pytest.mark.parametrize(("kind", "size"), [(Labelled, 3_000_000), (Streamed, 9_000_000)])
def test_one_in_too_many_to_compare_at_once_is_told_of_and_then_saved(path, kind, size):
    build = relabelling(kind, lambda: np.zeros(size))
    with pytest.warns(UserWarning, match="changed data/dataset.labels, which is too large.*step 1 and"):
        start(path, build, 2)
    assert start(path, build, 3) | start(path, build, 4) == {3: [7, 8], 4: [12, 13]}


def test_a_changed_object_among_many_is_told_of(path):
    class Record:
        label = 0

    def build():
        records = [Record() for _ in range(3000)]
        loader = midrun.resumable(data.DataLoader(Labelled(records, len)))
        return {"data": loader}, lambda state, step: setattr(records[7], "label", step)

    with pytest.warns(UserWarning, match="data/dataset.labels"):
        start(path, build, 1)


def test_records_that_only_lead_back_to_their_dataset_have_not_changed(path):
    def build():
        dataset = Labelled([], len)
        dataset.labels += [SimpleNamespace(owner=dataset, pixels=np.zeros(2)) for _ in range(1500)]
        batches = iter(loader := midrun.resumable(data.DataLoader(dataset)))
        return {"data": loader}, lambda state, step: (next(batches), setattr(dataset, "stage", step))

    assert_resumes(path, build, stops=(2, 3))


class Noisy(data.Dataset):
    def __init__(self):
        self.rng = random.Random(0)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return [self.rng.random()]


def test_each_of_many_datasets_has_its_generator_seeded():
    def noise(seed):
        torch.manual_seed(seed)
        loader = data.DataLoader(data.ConcatDataset([Noisy() for _ in range(1500)]), 4)
        return next(iter(midrun.resumable(loader)))[0]

    assert (noise(0) != noise(1)).all()


def epochs(path, stop, top=lambda state: None, each_step=lambda state: None):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1).eval()
    opt, loader = torch.optim.SGD(model.parameters(), 1.0), midrun.resumable(data.DataLoader(range(4)))
    with midrun.Checkpointer(path) as ckpt:
        state, step = ckpt.resume({"model": model, "opt": opt, "data": loader, "total": torch.zeros(())})
        while step < stop:
            top(state)
            each_step(state)
            for _ in loader:
                state["total"] += 1
                ckpt.save(step := step + 1, state)
                if step == stop:
                    break
                each_step(state)
    return state["opt"].param_groups[0]["lr"]


def halve(state):
    state["opt"].param_groups[0]["lr"] /= 2


@pytest.mark.parametrize("stop", [2, 4])
@pytest.mark.parametrize(
    ("top", "name"),
    [
        (halve, "opt/param_groups/0/lr"),
        (lambda state: state["total"].zero_(), "total"),
        (lambda state: torch.rand(1), "the global random generator of torch"),
        (lambda state: setattr(state["model"], "epochs", getattr(state["model"], "epochs", 0) + 1), "model/epochs"),
    ],
)
def test_the_top_of_an_epoch_that_runs_twice_is_named(path, stop, top, name):
    epochs(path, stop, top)
    with pytest.warns(UserWarning, match=f"resumed in mid-epoch, and {name} changed.*position == 0"):
        epochs(path, 7, top)


def test_a_guarded_or_repeatable_top_is_no_finding(path):
    def top(state):
        state["model"].train()
        state["opt"].param_groups[0]["momentum"] = state["data"].epoch / 10
        if state["data"].position == 0:
            halve(state)

    epochs(path, 2, top)
    assert epochs(path, 7, top) == 0.25


def test_nor_is_what_each_step_does_before_it_takes_its_batch(path):
    epochs(path, 2, each_step=halve)
    assert epochs(path, 4, each_step=halve) == 1 / 16


def test_a_forced_save_compares_everything(path):
    state, train = relabelling(Labelled, lambda: np.zeros(3_000_000))()
    with midrun.Checkpointer(path) as ckpt:
        ckpt.resume(state), train(state, 1)
        ckpt.save(1, state, force=True)
    assert start(path, relabelling(Labelled, lambda: np.zeros(3_000_000)), 2) == {2: [3, 4]}


def test_a_list_that_is_changed_and_then_copied(path):
    def build():
        dataset = Labelled([0] * 5000, sum)
        batches = iter(loader := midrun.resumable(data.DataLoader(dataset)))

        def train(state, step):
            batch = next(batches).item()
            dataset.labels[7] += step
            dataset.labels = list(dataset.labels)
            return batch

        return {"data": loader}, train

    assert_resumes(path, build, stops=(1, 3))


def test_shuffled_records_that_fill_caches_keep_their_order(path):
    class Shuffled(data.IterableDataset):
        def __init__(self):
            self.records = [SimpleNamespace(number=number, owner=self) for number in range(1500)]

        def __iter__(self):
            random.shuffle(self.records)
            for record in self.records[:3]:
                record.cached = True
                yield record.number

    def build():
        loader = midrun.resumable(data.DataLoader(Shuffled(), None))
        return {"data": loader}, lambda state, step: list(loader)

    assert_resumes(path, build, stops=(1, 2, 3))


@pytest.mark.parametrize(
    "make",
    [lambda: list(np.zeros(2000, "i4,f4")), lambda: torch.zeros(3_000_000).unfold(0, 1_000_000, 1)],
    ids=["structured rows", "windows of 8 TB"],
)
def test_unusual_constant_data(path, make):
    def build():
        batches = iter(loader := midrun.resumable(data.DataLoader(Labelled(make(), len))))
        return {"data": loader}, lambda state, step: next(batches)

    assert_resumes(path, build, stops=(1, 2))


@pytest.mark.parametrize("rows", [8, 50_000])
def test_an_edited_dataframe_is_told_of(path, rows):
    import pandas

    def build():
        frame = pandas.DataFrame({"file": [f"{n}.png" for n in range(rows)], "label": 0.0})
        loader = midrun.resumable(data.DataLoader(Labelled(frame, len)))

        def train(state, step):
            frame.loc[7, "label"] = step - 1

        return {"data": loader}, train

    start(path, build, 1)
    with pytest.warns(UserWarning, match="data/dataset.labels"):
        start(path, build, 2)


class Caching(data.Dataset):
    def __init__(self):
        self.cache = {}

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.cache.setdefault(index, SimpleNamespace(value=index)).value


def test_caches_that_the_first_batch_does_not_reach(path):
    def build():
        batches = iter(loader := midrun.resumable(data.DataLoader(data.ConcatDataset([Caching() for _ in range(4)]))))
        return {"data": loader}, lambda state, step: next(batches)

    assert_resumes(path, build)


def test_workers_end_with_the_loop_that_was_left(path):
    def build():
        batches = iter(loader := midrun.resumable(data.DataLoader(range(64), num_workers=1)))
        return {"data": loader}, lambda state, step: next(batches)

    before = set(multiprocessing.active_children())
    gc.disable()
    try:
        for stop in (2, 3):
            start(path, build, stop)
            assert set(multiprocessing.active_children()) <= before
    finally:
        gc.enable()


def test_gradients_that_the_top_of_an_epoch_clears(path):
    def accumulate(state):
        state["model"](torch.ones(1)).backward()

    epochs(path, 2, lambda state: state["opt"].zero_grad(), accumulate)
    with pytest.warns(UserWarning, match="opt/grads/model/bias"):
        epochs(path, 7, lambda state: state["opt"].zero_grad())


Experience = collections.namedtuple("Experience", "state reward")


@dataclasses.dataclass
class Record:
    state: np.ndarray
    reward: float


class Replayed(data.IterableDataset):
    """As in Lightning's example of DQN: it draws the whole epoch at once, from a buffer that the loop fills."""

    def __init__(self, buffer):
        self.buffer = buffer

    def __iter__(self):
        yield from [each.reward for each in random.sample(list(self.buffer), 8)]


def replaying(kind):
    def build():
        buffer = collections.deque((kind(np.zeros(2), -float(each)) for each in range(20)), 22)
        loader = midrun.resumable(data.DataLoader(Replayed(buffer), 2))
        batches = (batch for _ in range(9) for batch in loader)

        def train(state, step):
            batch = next(batches).tolist()
            buffer.append(kind(np.ones(2), float(step)))
            return batch

        return {"data": loader}, train

    return build


def test_a_replay_buffer_of_named_tuples(tmp_path):
    assert_resumes(tmp_path, replaying(Experience))


def test_a_replay_buffer_of_other_objects_is_warned_of():
    state, train = replaying(Record)()
    with pytest.warns(UserWarning, match="the loop changes the stream's buffer"):
        train(state, 1), train(state, 2)


class Taught(data.Dataset):
    def __init__(self, teacher):
        self.teacher = teacher

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.teacher.calls.append(index)
        return self.teacher(torch.arange(4.0).view(2, 2)).detach()


def test_the_first_batchs_test_leaves_no_trace_in_a_model_that_the_dataset_holds():
    teacher = torch.nn.BatchNorm1d(2)
    teacher.calls = []
    list(midrun.resumable(data.DataLoader(Taught(teacher))))
    assert teacher.calls == [0, 1] and teacher.num_batches_tracked == 2
