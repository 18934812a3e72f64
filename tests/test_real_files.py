"""Files and values as people really have them."""

import collections
import enum
import os
import shutil
import sys
import types
from datetime import timedelta

import fuzz
import numpy as np
import omegaconf
import pytest
import torch
from support import assert_same, cli, make_run, numbered, packs, resumed
from torch import nn

import midrun
from midrun import _patterns
from midrun._arguments import as_bytes
from midrun._checkpoint.schedule import Schedule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::FutureWarning")

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


@pytest.fixture(params=[True, False], ids=["zip", "legacy"])
def public(request, path, monkeypatch):
    """A file whose classes are in a module that the reader lacks. Gives its model."""
    monkeypatch.setitem(sys.modules, "theirs", theirs := types.ModuleType("theirs"))
    for name, base in {"Net": nn.Sequential, "Args": dict, "Callback": object}.items():
        setattr(theirs, name, type(name, (base,), {"__module__": "theirs"}))
    theirs.Mode = enum.Enum("Mode", "A B", module="theirs")
    theirs.Pair = collections.namedtuple("Pair", "a b", module="theirs")
    model = theirs.Net(nn.Linear(2, 2), nn.Sequential(nn.BatchNorm1d(2)))
    model.register_buffer("hidden", torch.ones(1), persistent=False)
    state = {
        "state_dict": model.state_dict(),
        "whole": model,
        "args": theirs.Args(lr=0.1, act=nn.ReLU, modes=[1, theirs.Mode.A], both={theirs.Mode.B}),
        "cfg": omegaconf.OmegaConf.create({"a": {"b": [1, {"c": 2}]}}),
        "callbacks": {theirs.Callback: {"best": 3}},
        "pair": theirs.Pair(1, 2),
        "sparse": torch.eye(2).to_sparse(),
        "objects": np.array([None, {}]),
        "day": np.datetime64("2020-01-01"),
        "rng": np.random.default_rng(0),
    }
    state["args"].shadow = torch.ones(1)
    torch.save(state, path, _use_new_zipfile_serialization=request.param)
    del sys.modules["theirs"]
    return model


def test_the_tensors_and_values_beside_unknown_classes(public, path):
    for entry in ("state_dict", "whole"):
        fresh = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.BatchNorm1d(2)))
        assert_same(midrun.load(path, {entry: fresh})[entry].state_dict(), public.state_dict())
    opened, loaded = midrun.open(path), midrun.load(path)
    assert (opened["args/lr"], opened["args/modes/0"], opened["callbacks/theirs.Callback/best"]) == (0.1, 1, 3)
    assert_same(loaded["whole"]["0.weight"], public[0].weight.detach().numpy())
    for name in ("args/act", "args/modes/1", "args/both", "cfg", "pair", "sparse", "objects", "day", "rng"):
        with pytest.raises(midrun.CheckpointError, match=f"{name} of {path} is a"):
            opened[name]
    assert loaded["args"][".shadow"] == 1
    assert "theirs" not in sys.modules


def test_an_unreadable_leaf_fails_when_it_is_asked_for(public, path):
    config = midrun.load(path)["cfg"]
    assert repr(config) == "<unreadable: a pickled omegaconf.dictconfig.DictConfig>"
    assert repr(config) in cli("show", path, "--select", "cfg") + cli("show", path)
    for ask in (
        lambda: config.a,
        lambda: config["a"],
        lambda: bool(config),
        lambda: midrun.load(path, select="cfg"),
        lambda: midrun.load(path, {"cfg": None}),
        lambda: midrun.load(path, {"new": {}}, rename={"cfg": "new/a"}),
        lambda: midrun.convert(path, path.parent / "copy"),
    ):
        with pytest.raises(midrun.CheckpointError, match="(cfg|new/a) .*is a pickled omegaconf.dictconfig.DictConfig"):
            ask()
    assert midrun.load(path, {"cfg": 1}, allow_missing="cfg") == {"cfg": 1}
    midrun.convert(path, path.parent / "copy", select="state_dict")


def test_torchscript(path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.BatchNorm1d(2)))
    torch.jit.save(torch.jit.script(model), path)
    assert_same(midrun.load(path), {key: value.numpy() for key, value in model.state_dict().items()})


def test_an_npz_with_an_object_entry(tmp_path):
    np.savez(file := tmp_path / "a.npz", w=np.arange(3), config={"a": 1})
    assert midrun.load(file)["w"].tolist() == [0, 1, 2]
    with pytest.raises(midrun.CheckpointError, match="config of .*a.npz is an array of Python objects"):
        midrun.open(file)["config"]


@pytest.mark.parametrize("cause", ["git-LFS pointer", "is a link to .*cp -rL"])
@pytest.mark.parametrize("sample", ["format-1/step-00000002", "shards", "dcp", "orbax"])
def test_the_true_cause_of_each_file_that_is_not_there(tmp_path, sample, cause):
    files = [file for file in sorted((fuzz.SAMPLES / sample).rglob("*")) if file.is_file()]
    for number, file in enumerate(files):
        folder = shutil.copytree(fuzz.SAMPLES / sample, tmp_path / f"{number}")
        (file := folder / file.relative_to(fuzz.SAMPLES / sample)).unlink()
        file.write_text(POINTER) if "LFS" in cause else file.symlink_to("../../blobs/0")
        with pytest.raises(midrun.CheckpointError, match=f"{file.name} (is a )?{cause}"):
            midrun.load(folder), midrun.load(folder, process=1)
    assert number


def test_an_unrelated_link_does_no_harm(tmp_path):
    (folder := shutil.copytree(fuzz.SAMPLES / "orbax", tmp_path / "orbax")).joinpath("tensorboard").symlink_to("gone")
    assert "w" in midrun.load(folder)


@pytest.mark.parametrize("keyword", ["allow_missing", "allow_unused", "select"])
def test_an_empty_pattern_is_not_everything(path, keyword):
    midrun.save(path, {"a": {"saved": 1} if keyword == "allow_unused" else {"x": 1}})
    with pytest.raises(midrun.StateMismatch):
        midrun.load(path, {"a": {"x": 0, "y": 0}}, **{keyword: ""})


def test_a_resume_does_not_pass_over_a_step_that_was_not_pulled(path):
    make_run(path, [1, 2])
    packs(path / "step-00000002")[0].write_text(POINTER)
    with pytest.raises(midrun.CorruptCheckpoint, match="git lfs pull"):
        resumed(path)


def test_a_mismatch_stays_a_screen_long_and_shows_each_kind(path):
    midrun.save(path, {"model": {f"a.{n}": 1 for n in range(5000)} | {"w": np.ones(2)}})
    with pytest.raises(midrun.StateMismatch) as caught:
        midrun.load(path, {"model": {f"b.{n}": 1 for n in range(5000)} | {"w": np.ones(3)}})
    text = str(caught.value)
    assert len(text) < 2500 and len(text.splitlines()) < 25 and len(caught.value.leaves) == 10001
    assert all(part in text for part in ("closest saved name: model/a.0\n", "not in the target", "target float64[3]"))


def test_patterns_that_list_every_leaf_are_tried_a_linear_number_of_times(path, monkeypatch):
    names = [f"h.{n}.w" for n in range(300)]
    midrun.save(path, {name: np.ones(1) for name in names})
    tries, match = [], _patterns.Pattern.match
    monkeypatch.setattr(_patterns.Pattern, "match", lambda *given: tries.append(1) or match(*given))
    for options in (
        {"select": names},
        {"rename": {name: f"new.{name}" for name in names}},
        {"rename": {name[:-1] + "*": f"new.{name[:-1]}*" for name in names}},
        {"derive": {f"new.{name}": (np.negative, name) for name in names}},
    ):
        tries.clear()
        assert len(midrun.load(path, **options)) == len(names) <= len(tries) <= 5 * len(names)


@pytest.mark.parametrize(
    ("every", "seconds"),
    [
        *[("1h 30m", 5400), ("1h30min", 5400), ("10 Minutes", 600), (" 1.5 hours\n", 5400), ("1m", 60), ("45S", 45)],
        *[("1:30:00", 5400), ("1 day, 2 hours", 93600), ("500ms", 0.5), (timedelta(minutes=2), 120)],
    ],
)
def test_durations(every, seconds):
    assert Schedule(every).seconds == seconds


@pytest.mark.parametrize("number", ["1000", " 1000 ", "1e3", "1_000", 1e3, np.int64(1000), np.float32(1000)])
def test_whole_numbers(path, number):
    with midrun.Checkpointer(path, every=number, keep=number, timeout=number, staging_limit=number) as ckpt:
        for step in (999, number, 1001):
            ckpt.save(step, numbered(1000))
    assert ckpt.steps() == [1000] and midrun.load(path, step=number)["n"] == 1000


@pytest.mark.parametrize(
    ("size", "count"),
    [("8gb", 8e9), ("8 GB", 8e9), ("8Gi", 2**33), ("8gib", 2**33), ("1.5MB", 1.5e6), ("8e9", 8e9), ("64b", 64), (0, 0)],
)
def test_sizes(size, count):
    assert as_bytes(size, "limit") == count


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"every": "1:30"}, "hours and minutes, or minutes and seconds"),
        ({"every": "1M"}, "millions, months or minutes"),
        ({"every": "1,000"}, "thousands separator"),
        ({"every": "1.000"}, "thousands separator"),
        ({"every": "1,5h"}, "thousands separator"),
        ({"every": "0.02"}, "pass '2%'"),
        ({"every": "2.5"}, "whole number"),
        ({"every": "-5s"}, "a duration such as"),
        ({"every": "nan"}, "whole number"),
        ({"keep": True}, "whole number"),
        ({"staging_limit": "8G"}, "1,000 or of 1,024"),
        ({"staging_limit": "8 giraffes"}, "with a unit"),
    ],
)
def test_what_is_ambiguous_says_why(path, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        midrun.Checkpointer(path, **options)


def test_urls_and_homes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    make_run((tmp_path / "my run #1").as_uri(), [1])
    assert os.listdir(tmp_path) == ["my run #1"]
    for spelled in ("~/my run #1", f"file://localhost{tmp_path}/my run #1", "file://~/my%20run%20%231"):
        assert resumed(spelled) == 1
    with pytest.raises(ValueError, match="names the host runs"):
        midrun.load("file://runs/a")
