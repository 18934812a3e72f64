"""What several test files share."""

import io
import json
import os
import runpy
import struct
import subprocess
import sys
import textwrap
import warnings
from collections import deque
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import xxhash

import midrun

ROOT = Path(__file__).parent.parent

TORTURE = bool(os.environ.get("MIDRUN_TORTURE"))  # `make torture`
DEVICE = os.environ.get("MIDRUN_DEVICE", "cpu")  # "cuda" runs apart/trainer.py and lightning_fit.py on a GPU
# Before a command. Root ignores permissions, until it gives up that right.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)


def long(*values):
    """Parameters of a test that `make table` runs in the place of `make test`."""
    return pytest.param(*values, marks=pytest.mark.long)


def bits(array):
    """The bytes of a NumPy, torch or JAX array, in row-major order."""
    if type(array).__module__.startswith("torch"):
        import torch

        array = array.detach().cpu().resolve_conj().resolve_neg()
        if array.itemsize <= 2:
            array = array.view(torch.uint8 if array.itemsize == 1 else torch.int16)
        return array.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
    return np.asarray(array).tobytes()


def assert_same(a, b):
    """The same types, the same order and the same bits, all the way down."""
    assert type(a) is type(b)
    if isinstance(a, dict):
        assert_same(list(a), list(b))
        assert_same(list(a.values()), list(b.values()))
    elif isinstance(a, list | tuple | deque):
        assert len(a) == len(b)
        for x, y in zip(a, b, strict=True):
            assert_same(x, y)
    elif hasattr(a, "dtype"):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert bits(a) == bits(b)
    elif isinstance(a, float | complex):
        assert struct.pack("dd", a.real, a.imag) == struct.pack("dd", b.real, b.imag)
    else:
        assert a == b


def through(path, state, into=None, **options):
    midrun.save(path, state, overwrite=True)
    return midrun.load(path, into, **options)


def packs(folder):
    return sorted(Path(folder).glob("*.safetensors"))


def data_bytes(folder):
    """The bytes of array data in a checkpoint."""
    return sum(pack.stat().st_size - 8 - int.from_bytes(pack.read_bytes()[:8], "little") for pack in packs(folder))


def flip(file, offset, bit=0):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1 << bit
    file.write_bytes(data)


def damage(folder, name, offset=0, within=None):
    """Flip one bit of a leaf, found by the safetensors header alone. Returns the file."""
    for pack in within or packs(folder):
        data = pack.read_bytes()
        size = int.from_bytes(data[:8], "little")
        if entry := json.loads(data[8 : 8 + size]).get(name):
            flip(pack, 8 + size + entry["data_offsets"][0] + offset)
            return pack
    raise LookupError(name)


def write_manifest(folder, fields):
    """Write a manifest with a valid checksum, by docs/format.md alone."""
    body = b'",' + json.dumps({k: v for k, v in fields.items() if k != "checksum"}, separators=(",", ":")).encode()[1:]
    (folder / "manifest.json").write_bytes(b'{"checksum":"' + xxhash.xxh3_128_hexdigest(body).encode() + body)


def read_manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def command(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def python(code, *arguments, status=0, prefix=(), timeout=300):
    result = subprocess.run([*prefix, *command(code, *arguments)], capture_output=True, text=True, timeout=timeout)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def cli(*arguments, status=0):
    """The output of a `midrun` command, run in this process. With --json, decoded."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["midrun", *map(str, arguments)]),
        warnings.catch_warnings(action="default"),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        runpy.run_module("midrun", run_name="__main__")
    assert (ended.value.code or 0) == status, out.getvalue() + err.getvalue()
    return json.loads(out.getvalue()) if "--json" in arguments else out.getvalue() + err.getvalue()


def numbered(step):
    """A state that shows which step it is from."""
    return {"w": np.full(1000, step, np.float32), "n": step}


def make_run(folder, steps, **options):
    with midrun.Checkpointer(folder, **options) as ckpt:
        for step in steps:
            ckpt.save(step, numbered(step))
    return ckpt.steps()


def resumed(folder, local=None, **options):
    """The step that a fresh process would resume from, after checking that the state is that step's."""
    with midrun.Checkpointer(folder, local=local) as ckpt:
        state, step = ckpt.resume(numbered(0), **options)
    assert_same(state, numbered(step))
    return step
