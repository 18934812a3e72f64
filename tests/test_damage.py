"""Damage is found, named, and passed over; other failures are not mistaken for it."""

import errno
import os
import random

import numpy as np
import pytest
import torch
from support import assert_same, damage, flip, make_run, numbered, packs, read_manifest, resumed, write_manifest

import midrun

FILES = {"manifest": "manifest.json", "index": "*.index.json", "pack": "*.safetensors"}
HARM = {
    "flip": lambda file: flip(file, -2),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "empty": lambda file: file.write_bytes(b""),
    "delete": lambda file: file.unlink(),
}


def test_one_flipped_bit_names_the_leaf_and_the_file(path):
    midrun.save(path, {"model": {"a": np.ones(9), "b": np.ones(900_000)}})
    pack = damage(path, "model/b", offset=5_000_000)
    with pytest.raises(midrun.CorruptCheckpoint, match=f"model/b fails its checksum in {pack.name}"):
        midrun.load(path)


def test_no_flipped_bit_goes_unnoticed(path):
    midrun.save(path, {"a": np.arange(300), "b": [np.ones(3, "u1"), "text"]}, metadata={"k": 1})
    rng = random.Random(0)
    for file in path.iterdir():
        size = file.stat().st_size
        for offset in rng.sample(range(size), min(size, 400)):
            bit = rng.randrange(8)
            flip(file, offset, bit)
            with pytest.raises(midrun.CorruptCheckpoint):
                midrun.load(path)
            flip(file, offset, bit)
    assert midrun.load(path)["b"][1] == "text"


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize("file", FILES)
def test_load_raises_and_resume_falls_back(path, file, harm):
    make_run(path, [1, 2])
    [victim] = (path / "step-00000002").glob(FILES[file])
    if (file, harm) == ("pack", "flip"):
        damage(victim.parent, "w")
    else:
        HARM[harm](victim)
    for where in (path, victim.parent):
        with pytest.raises(midrun.CorruptCheckpoint, match=victim.name):
            midrun.load(where)
    with pytest.raises(midrun.CorruptCheckpoint):
        resumed(path, step=2)
    with midrun.Checkpointer(path) as ckpt:
        with pytest.warns(UserWarning, match="passing over a damaged step"):
            assert_same(ckpt.resume(numbered(0)), (numbered(1), 1))
        ckpt.save(2, numbered(2))
    assert resumed(path) == 2


@pytest.mark.parametrize("harm", ["cut", "delete"])
def test_a_short_or_missing_pack_is_found_before_the_target_changes(path, harm):
    midrun.save(path, numbered(1))
    HARM[harm](packs(path)[0])
    target = numbered(0)
    with pytest.raises(midrun.CorruptCheckpoint) as caught:
        midrun.load(path, target)
    assert "partly" not in str(caught.value)
    assert_same(target, numbered(0))


def test_with_no_good_step_resume_never_starts_from_scratch(path):
    make_run(path, [1, 2])
    (path / "step-00000001/manifest.json").unlink()
    damage(path / "step-00000002", "w")
    with pytest.warns(UserWarning), pytest.raises(midrun.CorruptCheckpoint, match=r"(?s)Every step.*00002.*00001"):
        resumed(path)


@pytest.mark.filterwarnings("ignore:midrun")
@pytest.mark.parametrize("allow_missing", [(), "late"])
def test_falling_back_equals_restoring_the_older_step(path, allow_missing):
    def build(late):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2)
        state = {"model": model, "opt": torch.optim.Adam(model.parameters())}
        return state | ({"late": torch.zeros(2)} if late else {}) | {"last": torch.zeros(2)}

    def outcome(**options):
        state, step = midrun.Checkpointer(path).resume(build(allow_missing), allow_missing=allow_missing, **options)
        parts = [state["model"].state_dict(), state["opt"].state_dict(), state["model"].weight.grad]
        return step, parts, state.get("late"), torch.rand(1)

    with midrun.Checkpointer(path) as ckpt:
        ckpt.save(1, build(late=False))
        state = build(allow_missing)
        state["model"](torch.rand(2)).sum().backward()
        state["opt"].step()
        state.get("late", torch.zeros(1)).add_(1)
        ckpt.save(2, state)
    damage(path / "step-00000002", "last")
    assert_same(outcome(), outcome(step=1))


def test_a_mismatch_causes_no_fallback(path):
    with midrun.Checkpointer(path) as ckpt:
        ckpt.save(1, numbered(1))
        ckpt.save(2, {"w": np.ones(1), "n": 2})
    with pytest.raises(midrun.StateMismatch, match="step-00000002"):
        resumed(path)


def test_a_newer_format_causes_no_fallback(path):
    make_run(path, [1, 2])
    write_manifest(path / "step-00000002", read_manifest(path / "step-00000002") | {"version": 3})
    with pytest.raises(midrun.CheckpointError, match="Upgrade midrun"):
        resumed(path)


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES])
def test_an_io_error_causes_no_fallback(path, monkeypatch, code):
    make_run(path, [1, 2])
    real = os.open

    def failing(file, *args):
        if "step-00000002" in file:
            raise OSError(code, os.strerror(code), file)
        return real(file, *args)

    monkeypatch.setattr(os, "open", failing)
    with pytest.raises(midrun.CheckpointError, match=os.strerror(code)) as caught:
        resumed(path)
    assert caught.value.errno == code and not isinstance(caught.value, midrun.CorruptCheckpoint)
