"""What a Checkpointer tells its subscribers. They have no public name, so this uses the private ones."""

import os
from pathlib import Path

import pytest

import midrun
from midrun._checkpoint import events


class Recorder(events.Subscriber):
    def __init__(self):
        self.calls = []

    def on_resume(self, step):
        self.calls.append(("resume", step))

    def on_step(self, step):
        return step == 3

    def on_commit(self, record):
        self.calls.append(
            ("commit", record.step, [name for name in sorted(os.listdir(Path(record.path).parent)) if "step" in name])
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
