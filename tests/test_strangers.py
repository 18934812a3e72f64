"""Checkpoints that were made to do harm. The random ones come from fuzz.py."""

import io
import json
import os
import pickle
import random
import shutil
import zipfile

import fuzz
import h5py
import numpy as np
import pytest
import torch
from support import UNPRIVILEGED, contents, make_run, numbered, packs, python, read_manifest, resumed, write_manifest

import midrun
from midrun._io import limits


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_random_edits(target):
    rng = random.Random(target)
    assert target == "pickle" or fuzz.attempt(target, b"") == 0
    refusals = [fuzz.attempt(target, rng.randbytes(4 * rng.randint(1, 3))) for _ in range(15)]
    assert target == "header" or any(refusals)  # midrun reads by the index


def nested(levels, leaf):
    for _ in range(levels):
        leaf = {"a": leaf}
    return leaf


@pytest.mark.parametrize("leaf", [1, np.zeros(1)])
def test_what_is_too_deep_to_read_is_not_saved(path, leaf):
    midrun.save(path, nested(64, leaf))
    assert midrun.load(path, nested(64, leaf)) == midrun.load(path) == nested(64, leaf)
    before = contents(path)
    for levels in (110, 5000):
        with pytest.raises(midrun.CheckpointError, match="deep"):
            midrun.save(path, nested(levels, leaf), overwrite=True)
    assert contents(path) == before


def test_brackets_in_strings_are_not_levels(path):
    midrun.save(path, state := {"[" * 300: '\\"' + "{" * 300 + "\\", "b": "[" * 300})
    assert midrun.load(path) == state


def test_limits_refuse_before_parsing(path, monkeypatch):
    midrun.save(path, {"w": np.zeros(1), "list": [0] * 1000})
    with monkeypatch.context() as patch, pytest.raises(midrun.CheckpointError, match="values, and midrun's limit"):
        patch.setattr(limits, "VALUES", 1000)
        midrun.load(path)
    write_manifest(path, read_manifest(path) | {"metadata": nested(300, 1)})
    with pytest.raises(midrun.CheckpointError, match="levels of brackets"):
        midrun.load(path)
    os.truncate(path / "manifest.json", 1 << 40)  # sparse
    with pytest.raises(midrun.CheckpointError, match="bytes, and midrun's limit"):
        midrun.load(path)


def test_a_shape_is_not_taken_on_trust(path):
    midrun.save(path, {"w": np.zeros(1 << 14)})
    manifest = read_manifest(path)
    write_manifest(path, manifest | {"arrays": [["float64", [1 << 40], "numpy", 0]]})
    for read in (lambda: midrun.load(path), lambda: midrun.open(path)["w"][:]):
        with pytest.raises(midrun.CorruptCheckpoint, match="need more than"):
            read()
    manifest["tree"]["items"] = dict.fromkeys(map(str, range(5000)), 0)
    write_manifest(path, manifest | {"arrays": [["float64", [1 << 14], "jax", 0]]})
    with pytest.raises(midrun.CheckpointError, match="would load as"):
        midrun.load(path)


def linked_from(file, elsewhere):
    file.rename(elsewhere)
    file.symlink_to(os.path.relpath(elsewhere, file.parent))


@pytest.mark.parametrize("sample", ["format-1/step-00000002", "shards", "dcp", "orbax"])
def test_no_file_is_read_through_a_link_that_leads_out(tmp_path, sample):
    for number, file in enumerate(sorted((fuzz.SAMPLES / sample).rglob("*"))):
        folder = shutil.copytree(fuzz.SAMPLES / sample, tmp_path / f"{number}")
        linked_from(file := folder / file.relative_to(fuzz.SAMPLES / sample), tmp_path / f"{number}-secret")
        with pytest.raises(midrun.CheckpointError, match=f"{file.name} is a link to .*secret.*cp -rL"):
            midrun.load(folder), midrun.load(folder, process=1)
    assert number


def test_a_conversion_copies_no_file_from_outside(tmp_path):
    folder = shutil.copytree(fuzz.SAMPLES / "shards", tmp_path / "theirs")
    (tmp_path / "secret").write_text("key")
    (folder / "config.json").symlink_to("../secret")
    assert midrun.load(folder)["w"].sum() == 276
    with pytest.raises(midrun.CheckpointError, match=r"config\.json is a link"):
        midrun.convert(folder, tmp_path / "ours", to="huggingface")
    assert not (tmp_path / "ours").exists()


def test_blobs_that_are_a_link_open_no_way_out(tmp_path):
    folder = shutil.copytree(fuzz.SAMPLES / "shards", tmp_path / "models--a/snapshots/1")
    (tmp_path / "home").mkdir()
    (tmp_path / "models--a/blobs").symlink_to("../home")
    linked_from(folder / "a.safetensors", tmp_path / "models--a/blobs/a")
    with pytest.raises(midrun.CheckpointError, match="is a link"):
        midrun.load(folder)


def test_no_way_out_through_a_folder_among_the_blobs(tmp_path):
    folder = shutil.copytree(fuzz.SAMPLES / "orbax", tmp_path / "models--a/snapshots/1")
    (blobs := tmp_path / "models--a/blobs").mkdir()
    linked_from(folder / "w", blobs / "w")
    linked_from(blobs / "w/0.0", tmp_path / "secret")
    with pytest.raises(midrun.CheckpointError, match="is a link"):
        midrun.load(folder)


@pytest.mark.processes
def test_no_way_out_through_a_folder_that_cannot_be_listed(tmp_path):
    folder = shutil.copytree(fuzz.SAMPLES / "orbax", tmp_path / "orbax")
    linked_from(folder / "w/0.0", tmp_path / "secret")
    (folder / "w").chmod(0o311)
    code = "import sys, midrun, pytest; pytest.raises(midrun.CheckpointError, midrun.load, sys.argv[1]).match('permis')"
    python(code, folder, prefix=UNPRIVILEGED)
    (folder / "w").chmod(0o755)


def test_a_link_to_a_manifest_is_not_enough_to_stand_for_its_checkpoint(tmp_path):
    midrun.save(tmp_path / "private", np.ones(3))
    (tmp_path / "theirs").mkdir()
    for name in ("manifest.json", "00000000-00000.index.json"):
        (tmp_path / "theirs" / name).symlink_to("../private/manifest.json")
    with pytest.raises(midrun.CheckpointError, match="is a link"):
        midrun.load(tmp_path / "theirs")


@pytest.mark.processes
def test_carrying_on_a_strangers_run_writes_nothing_outside(tmp_path):
    make_run(run := tmp_path / "run", [1, 2, 3])
    midrun.save(home := tmp_path / "home", {"mine": np.ones(3)})
    (run / ".lock").unlink()
    (run / ".lock").symlink_to(home / "new")
    tokens = {step: read_manifest(run / f"step-{step:08d}")["token"] for step in (1, 3)}
    (run / f"abandoned-step-00000003-{tokens[3]}").symlink_to(home)
    (run / f"step-00000001/{tokens[1]}.trash").symlink_to(home / "manifest.json")
    before = contents(home)
    python("import midrun.__main__", "prune", run, "--keep", "2")
    assert not (run / "step-00000001").exists()
    with midrun.Checkpointer(run, keep=1) as ckpt:
        ckpt.resume(numbered(0), step=2)
        ckpt.save(4, numbered(4))
    assert contents(home) == before and ckpt.steps() == [2, 4] and resumed(run) == 4  # going back pins
    assert midrun.load(run / f"abandoned-step-00000003-{tokens[3]}")["n"] == 3


@pytest.mark.parametrize(
    ("leaf", "claim", "finding"),
    [
        ("w", {"shape": [1 << 20, 1 << 20]}, "would load as"),
        ("w", {"shape": [1 << 18, 1 << 18], "chunks": [1 << 18, 1 << 18]}, "would load as"),
        ("w", {"chunks": [1 << 18, 1 << 18]}, "chunks of"),
        ("list.0", {"shape": [1 << 40], "chunks": [1]}, "the number"),
    ],
)
def test_orbax_arrays_that_unfold(tmp_path, leaf, claim, finding):
    folder = shutil.copytree(fuzz.SAMPLES / "orbax", tmp_path / "orbax")
    (folder / leaf / ".zarray").write_text(json.dumps(json.loads((folder / leaf / ".zarray").read_text()) | claim))
    for read in (lambda: midrun.load(folder), lambda: midrun.open(folder)["w"][:1, :1]):
        with pytest.raises(midrun.CheckpointError, match=finding):
            read()


@pytest.mark.parametrize(
    ("claim", "finding"),
    [
        ({"shape": (1 << 40,), "chunks": (8,)}, "would load as"),
        ({"shape": (4,), "maxshape": (None,), "chunks": (1 << 29,)}, "chunks of"),
        ({"shape": (4,), "compression": 32015, "allow_unknown_filter": True}, "other than by gzip"),
    ],
)
def test_hdf5_arrays_that_unfold(tmp_path, claim, finding):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("w", data=np.arange(9.0), compression="gzip", shuffle=True, fletcher32=True)
        file.create_dataset("sparse", (1 << 30,), "f4", chunks=(1024,), compression="lzf")[:4] = 2
    with midrun.open(tmp_path / "a.h5") as opened:
        assert opened["w"][:].sum() == 36 and opened["sparse"][:8].sum() == 8
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("w", dtype="f4", **claim)
    with pytest.raises(midrun.CheckpointError, match=finding):
        midrun.load(tmp_path / "a.h5")


def test_a_pipe_in_an_orbax_folder(tmp_path):
    folder = shutil.copytree(fuzz.SAMPLES / "orbax", tmp_path / "orbax")
    (folder / "w/0.0").unlink()
    os.mkfifo(folder / "w/0.0")
    with pytest.raises(midrun.CheckpointError, match="Not a regular file"):
        midrun.load(folder)


def test_a_pipe_in_a_files_place(path):
    midrun.save(path, np.zeros(1))
    for file in (*packs(path), path / "manifest.json"):
        file.unlink()
        os.mkfifo(file)
        with pytest.raises(midrun.CorruptCheckpoint, match="missing"):
            midrun.load(path)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "program",
    [
        pickle.BYTEARRAY8 + (1 << 40).to_bytes(8, "little"),
        pickle.BINBYTES8 + (1 << 40).to_bytes(8, "little"),
        pickle.EMPTY_DICT + pickle.NONE + pickle.TUPLE1 * 500_000 + pickle.NONE + pickle.SETITEM,
        pickle.EMPTY_DICT + pickle.NONE + (pickle.DUP + pickle.TUPLE2) * 60 + pickle.NONE + pickle.SETITEM,
        pickle.EMPTY_LIST + (pickle.MEMOIZE + pickle.POP + pickle.MARK + b"h\0h\0" + pickle.LIST + b"q\0") * 60,
        pickle.dumps([b"x" * 100_000] * 5000)[2:],
        b"ctorch\ndevice\n]" + (b"q\0" + pickle.POP + b"(h\0h\0l") * 60 + pickle.TUPLE1 + pickle.REDUCE,
    ],
    ids=["a bytearray", "bytes", "a deep tuple", "a doubling tuple", "a doubling list", "repeats", "an argument"],
)
def test_pickle_bombs(program):
    assert fuzz.attempt("pickle", program) == 4


def test_a_far_memo_index_takes_no_memory():
    fuzz.attempt("pickle", pickle.NONE + pickle.LONG_BINPUT + (1 << 30).to_bytes(4, "little"))


def test_arrays_that_unfold(tmp_path):
    torch.save({"w": torch.zeros(1).expand(1 << 40)}, tmp_path / "a.pt")
    with pytest.raises(midrun.CheckpointError, match="would load as"):
        midrun.load(tmp_path / "a.pt")
    np.save(array := io.BytesIO(), np.zeros(10))
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("w.npy", array.getvalue())
    with pytest.raises(midrun.CorruptCheckpoint, match="other than deflate"):
        midrun.load(tmp_path / "a.npz")
    np.savez_compressed(tmp_path / "b.npz", w=np.zeros(5 << 20))
    assert midrun.load(tmp_path / "b.npz")["w"].nbytes == 40 << 20


def test_what_could_not_be_read_is_not_saved(path):
    with pytest.raises(midrun.UnsupportedState, match="NumPy cannot hold"):
        midrun.save(path, torch.zeros([1] * 65))


@pytest.mark.parametrize("field", [{"metrics": [1]}, {"metrics": {"dict": [["a", "b"]]}}, {"time": 1e300}])
def test_a_head_of_the_wrong_types(path, field):
    midrun.save(path, 1)
    write_manifest(path, read_manifest(path) | field)
    with pytest.raises(midrun.CorruptCheckpoint):
        midrun.open(path)


def test_an_orbax_run_of_zeros_with_a_backup_in_it(path):
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(path) as manager:
        manager.save(900, args=ocp.args.StandardSave({"w": np.zeros(5 << 20)}))
    shutil.copytree(path / "900", path / "backup_20240101")
    assert midrun.open(path).step == 900 and midrun.load(path)["w"].nbytes == 40 << 20
