"""The format, held against docs/format.md and the safetensors package."""

import json
import shutil

import numpy as np
import pytest
import xxhash
from safetensors import safe_open
from safetensors.numpy import save as safetensors_bytes
from support import assert_same, contents, packs, read_manifest, through, write_manifest

import midrun
from midrun._io import snapshot


def test_stored_names(path):
    one = np.ones(1)
    keys = ["a.b", "a/b", "50%", "#1", "@midrun", "a#@", "", 1, -2.5, None, b"x", (1, "a/b"), "1", "é", "\udc80"]
    midrun.save(path, dict.fromkeys(keys, one) | {"list": [one, {"x": one}], "plain": [1, 2], "none": {}})
    assert list(midrun.open(path)) == [
        *["a.b", "a%2Fb", "50%25", "%231", "%40midrun", "a#@", "%", "#1", "#-2.5", "#None", "#b'x'", "#(1,'a%2Fb')"],
        *["1", "é", "%ED%B2%80", "list/0", "list/1/x", "plain", "none"],
    ]


def test_packs_are_safetensors_files_with_whole_arrays_by_name(path, monkeypatch):
    monkeypatch.setattr(snapshot, "PACK_BYTES", 1000)
    arrays = {
        f"w{i}": np.arange(n).astype(d) for i, (n, d) in enumerate([(3, "u1"), (50, "f8"), (7, "f2"), (900, "i4")] * 2)
    }
    state = {"model": arrays, "wide": np.ones(2, "c16")}
    assert_same(through(path, state), state)
    found = {}
    for pack in packs(path):
        with safe_open(pack, "np") as file:
            assert file.metadata() == {"format": "pt"}
            found |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    assert len(packs(path)) > 2
    assert found.pop("wide").tobytes() == state["wide"].tobytes()
    assert_same({name: found[f"model/{name}"] for name in arrays}, arrays)


def test_the_spec_is_enough_to_read_and_verify_an_array(path):
    array = np.random.default_rng(0).random(300_000)
    midrun.save(path, {"small": np.ones(3), "w": array})
    raw, manifest = (path / "manifest.json").read_bytes(), read_manifest(path)
    assert manifest["checksum"] == xxhash.xxh3_128_hexdigest(raw[45:])
    number = manifest["tree"]["items"]["w"]
    assert manifest["arrays"][number][:2] == ["float64", [300_000]]
    index = (path / f"{manifest['token']}-00000.index.json").read_bytes()
    assert manifest["indexes"] == [xxhash.xxh3_128_hexdigest(index)]
    [pack] = json.loads(index)["packs"]
    row, block = pack["arrays"].index(number), manifest["block"]
    data = (path / pack["file"]).read_bytes()[pack["offsets"][row] :][: array.nbytes]
    assert data == array.tobytes()
    sums = [xxhash.xxh3_128_hexdigest(data[start : start + block]) for start in range(0, len(data), block)]
    assert len(sums) == 3 and pack["checksums"][row] == "".join(sums)


@pytest.fixture
def two_processes(path):
    """A checkpoint written from the spec alone: `w` in two pieces, and a `position` for each process."""
    path.mkdir()
    indexes = []
    for process in range(2):
        pieces = {"a": np.arange(6, dtype="i4").reshape(2, 3) + 6 * process, "b": np.full(2, process, "i4")}
        data, file = safetensors_bytes(pieces), f"0123abcd-0000{process}-000.safetensors"
        start = len(data) - 32
        pack = {
            "file": file,
            "size": len(data),
            "header_size": start,
            "header_checksum": xxhash.xxh3_128_hexdigest(data[:start]),
            "arrays": [0, -1],
            "cells": [process, 0],
            "offsets": [start, start + 24],
            "checksums": [xxhash.xxh3_128_hexdigest(piece.tobytes()) for piece in pieces.values()],
        }
        index = json.dumps({"packs": [pack], "local": {"position": -1}, "arrays": [["int32", [2], "numpy", 0]]})
        (path / file).write_bytes(data)
        (path / f"0123abcd-0000{process}.index.json").write_text(index)
        indexes.append(xxhash.xxh3_128_hexdigest(index.encode()))
    tree = {"type": "branch", "kind": "dict", "items": {"w": 0, "position": {"type": "per-process"}}}
    fields = {"format": "midrun", "version": 1, "token": "0123abcd", "time": 0, "step": None, "block": 1 << 20}
    fields |= {"metadata": None, "metrics": None, "tree": tree, "own": None, "indexes": indexes}
    fields |= {"arrays": [["int32", [4, 3], "numpy", 0]], "layouts": [{"cuts": [[2], []], "writers": [0, 1]}]}
    write_manifest(path, fields)
    return path


def test_pieces_and_per_process_leaves(two_processes):
    w = np.arange(12, dtype="i4").reshape(4, 3)
    assert_same(midrun.load(two_processes), {"w": w, "position": np.full(2, 0, "i4")})
    assert_same(midrun.load(two_processes, process=1), {"w": w, "position": np.full(2, 1, "i4")})
    with pytest.raises(ValueError, match="processes 0 to 1"):
        midrun.load(two_processes, process=2)


def test_a_reader_opens_only_the_indexes_that_it_needs(two_processes):
    (two_processes / "0123abcd-00001.index.json").unlink()
    assert midrun.open(two_processes)["w"][1].tolist() == [3, 4, 5]
    with pytest.raises(midrun.CorruptCheckpoint, match=r"00001\.index\.json is missing"):
        midrun.open(two_processes)["w"][2]


def test_a_newer_format_says_to_upgrade(path):
    midrun.save(path, 1)
    write_manifest(path, {"format": "midrun", "version": 3})
    with pytest.raises(midrun.CheckpointError, match=r"version 3.*Upgrade midrun") as caught:
        midrun.load(path)
    assert not isinstance(caught.value, midrun.CorruptCheckpoint)


@pytest.mark.parametrize("dtype", ["numpy:'O'", "numpy:[('a', 'O')]", "numpy:__import__('os')", "os.system"])
def test_a_manifest_cannot_name_objects_or_code(path, dtype):
    midrun.save(path, np.ones(1))
    write_manifest(path, read_manifest(path) | {"arrays": [[dtype, [1], "numpy", 0]]})
    with pytest.raises(midrun.CorruptCheckpoint, match="unknown dtype"):
        midrun.load(path)


def test_a_step_folder_stands_alone(tmp_path):
    with midrun.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(1, {"w": np.ones(3)})
        ckpt.save(2, {"w": np.ones(3)})
    shutil.move(tmp_path / "run/step-00000002", tmp_path / "elsewhere")
    shutil.rmtree(tmp_path / "run")
    assert_same(midrun.load(tmp_path / "elsewhere"), {"w": np.ones(3)})
    assert not any(str(tmp_path).encode() in data for data in contents(tmp_path / "elsewhere").values())


def test_a_dtype_of_the_future_is_no_damage(path):
    midrun.save(path, np.ones(1), metadata={"version": np.str_("2.0")})
    write_manifest(path, read_manifest(path) | {"arrays": [["float3", [1], "numpy", 0]]})
    with pytest.raises(midrun.CheckpointError, match=r"float3.*Upgrade") as caught:
        midrun.load(path)
    assert not isinstance(caught.value, midrun.CorruptCheckpoint)
