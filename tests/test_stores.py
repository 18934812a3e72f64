"""The same behaviour in a local folder and in a real S3 server."""

import numpy as np
import pytest
from support import assert_same, make_run, numbered, resumed, through

import midrun
from midrun._checkpoint import save
from midrun._io import snapshot
from midrun._io.formats.native import commit
from midrun._io.storage import folder_at

STATE = {"large": np.random.default_rng(0).random((1000, 2600)), "small": [np.ones(n) for n in range(50)], "n": 3}


def names(place):
    return sorted(folder_at(place).list())


def pack_of(place):
    folder = folder_at(place)
    return folder, next(name for name in folder.list() if name.endswith(".safetensors"))


def during_the_next_write(monkeypatch, action):
    real = save.write_rank

    def write_rank(*args):
        monkeypatch.setattr(save, "write_rank", real)
        written = real(*args)
        action()
        return written

    monkeypatch.setattr(save, "write_rank", write_rank)


@pytest.mark.parametrize("pack_bytes", [1000, 1 << 28])
def test_round_trip_and_slices(place, monkeypatch, pack_bytes):
    monkeypatch.setattr(snapshot, "PACK_BYTES", pack_bytes)
    assert_same(through(f"{place}/a b+%é", STATE), STATE)
    assert_same(midrun.open(f"{place}/a b+%é/")["large"][700:, 5], STATE["large"][700:, 5])


def test_a_background_save_of_a_large_state(place):
    with midrun.Checkpointer(place) as ckpt:
        ckpt.save(1, STATE)
    assert_same(midrun.load(place), STATE)


def test_missing_taken_and_overwritten(place):
    with pytest.raises(midrun.CheckpointNotFound, match="does not exist"):
        midrun.load(place)
    midrun.save(place, numbered(1))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        midrun.save(place, numbered(2))
    with pytest.raises(midrun.CheckpointError, match="is a file"):
        midrun.load(f"{place}/manifest.json")
    assert through(place, numbered(2))["n"] == 2 and len(names(place)) == 3


def test_retention_and_going_back(place):
    assert make_run(place, range(1, 8), keep=2, keep_every=3) == [3, 6, 7]
    with midrun.Checkpointer(place) as ckpt:
        ckpt.resume(numbered(0), step=3)
        ckpt.save(6, numbered(6))
        assert not ckpt.save(6, numbered(6), force=True)
    assert ckpt.steps() == [3, 6] and resumed(place) == 6
    assert [midrun.load(f"{place}/{name}")["n"] for name in names(place) if name.startswith("aban")] == [6, 7]


def test_a_forgotten_resume(place):
    make_run(place, [1, 2])
    with pytest.raises(FileExistsError, match="resume"):
        make_run(place, [1])


@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_damage_is_passed_over(place, harm):
    make_run(place, [1, 2])
    folder, name = pack_of(f"{place}/step-00000002")
    data, opened = folder.read(name), midrun.open(place)
    if harm == "delete":
        folder.delete(name)
    else:
        folder.write(name, data[:100] if harm == "cut" else data[:4096] + bytes(len(data) - 4096))
    with pytest.raises(midrun.CorruptCheckpoint):
        opened["w"][...]
    with pytest.warns(UserWarning, match="passing over"):
        assert resumed(place) == 1


def test_an_abandoned_save_is_invisible_and_is_cleared_away(place, monkeypatch):
    make_run(place, [1])
    with monkeypatch.context() as patch:
        patch.setattr(commit.Draft, "discard", lambda *_, **__: None)
        during_the_next_write(patch, lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            make_run(place, [2])
    assert len(names(f"{place}/step-00000002")) == 3 and resumed(place) == 1
    with midrun.Checkpointer(place) as ckpt:
        ckpt.resume(numbered(0))
        ckpt.save(3, numbered(3))
    assert names(f"{place}/step-00000002") == []


@pytest.mark.parametrize("overwrite", [False, True])
def test_of_two_saves_at_once_one_wins_whole(place, monkeypatch, overwrite):
    if overwrite:
        midrun.save(place, numbered(0))
    during_the_next_write(monkeypatch, lambda: midrun.save(place, numbered(2), overwrite=overwrite))
    with pytest.raises(FileExistsError, match="Another writer"):
        midrun.save(place, numbered(1), overwrite=overwrite)
    assert_same(midrun.load(place), numbered(2))
    assert len(names(place)) == 3


def test_the_commit_itself_is_conditional(place):
    folder = folder_at(place)
    folder.create()
    folder.write("first", b""), folder.write("second", b"")
    folder.publish("first", "name", b"1", None)
    with pytest.raises(FileExistsError):
        folder.publish("second", "name", b"2", None)
    with pytest.raises(FileNotFoundError):
        folder.publish("first", "name", b"3", folder.version("name"))
    assert folder.read("name") == b"1"


def test_of_two_writers_on_a_run_one_goes_on(place):
    writers, outcomes = [midrun.Checkpointer(place) for _ in "ab"], {}
    for step in range(1, 7):
        ckpt = writers[step % 2]
        try:
            if step <= 2:
                ckpt.resume(numbered(0))
            ckpt.save(step, numbered(step)), ckpt.wait()
        except midrun.CheckpointError as error:
            outcomes[step] = "Another Checkpointer" in str(error) or "Another writer" in str(error)
    assert outcomes in ({2: True, 4: True, 6: True}, {3: True, 5: True})
    assert writers[0].steps() == sorted(set(range(1, 7)) - outcomes.keys())
