"""What a Checkpointer tells its subscribers. They have no public name, so this uses the private ones."""

import numpy as np
import pytest
from support import packs

import midrun
from midrun._checkpoint import events


class Recorder(events.Subscriber):
    def __init__(self):
        self.calls, self.records = [], []

    def on_resume(self, step):
        self.calls.append(("resume", step))

    def on_step(self, step):
        return step == 3

    def on_commit(self, record):
        self.records.append(record)
        self.calls.append(
            ("commit", record.step, [name for name in sorted(record.folder.child("..").list()) if "step" in name])
        )

    def on_pause(self, paused):
        self.calls.append(("pause", paused.step, paused.state["n"]))


@pytest.fixture
def recorder(monkeypatch):
    monkeypatch.setattr(events, "FOR_EVERY_RUN", [lambda: made])
    made = Recorder()
    return made


def test_a_commit_is_told_before_retention_and_a_subscriber_can_ask_for_a_save(path, recorder):
    with midrun.Checkpointer(path, every=2, keep=1) as ckpt:
        ckpt.resume({"n": 0})
        assert [ckpt.save(step, {"n": step}) for step in (1, 2, 3)] == [False, True, True]
    assert recorder.calls == [
        ("resume", 0),
        ("commit", 2, ["step-00000002"]),
        ("commit", 3, ["step-00000002", "step-00000003"]),
        ("pause", 3, 3),
    ]
    assert ckpt.steps() == [3]


def test_the_record_counts_what_is_stored_and_what_was_written(path, recorder):
    state = {"frozen": np.arange(1 << 18), "trained": np.zeros(10)}
    with midrun.Checkpointer(path, share_unchanged=True) as ckpt:
        for step in (4, 5, 6):
            state["trained"] += 1
            ckpt.save(step, state, metrics={"loss": 1 / step})
    for record in recorder.records:
        files = [file.stat() for file in packs(record.folder.path)]
        assert record.bytes == sum(file.st_size for file in files)
        assert record.metrics == {"loss": 1 / record.step}
        assert record.stall_seconds > 0 and record.write_seconds > 0
    first, _, last = recorder.records
    assert first.bytes_written == first.bytes
    assert last.bytes_written == sum(file.st_size for file in files if file.st_nlink == 1) < last.bytes / 10
