"""Checkpoints from a stranger, whose checksums are right. `make fuzz` drives these with atheris.

Each target turns bytes into a folder. Reading it may only succeed or raise a `CheckpointError`, within bounded memory,
and without running code or opening a file elsewhere.
"""

import copy
import functools
import io
import json
import os
import pickle
import shutil
import sys
import tempfile
import tracemalloc
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

SAMPLES = Path(__file__).parent / "samples"
ODD = [
    *(
        None,
        True,
        0,
        1,
        -1,
        2,
        7,
        4096,
        2**26,
        2**31,
        2**40,
        2**62,
        2**63 - 1,
        -(2**63),
        1.5,
        [],
        {},
        [[]],
        [0],
        [2**40],
    ),
    *(
        "",
        "../outside",
        "/etc/hostname",
        "%ED",
        "#1",
        "bytes",
        "scalar",
        "jax",
        "jax:key:x",
        "torch:cpu",
        "uint8",
        "F32",
    ),
    *("numpy:'V2000000000'", "numpy:[('a','O')]", "numpy:'U1'", "numpy:()", "numpy:[()]", [1] * 70, [0, 2**62, 4]),
    *({"type": "per-process"}, {"type": "value", "value": {"set": [[]]}}, {"int": "x"}, {"deque": [-1, []]}),
]


def edited(document, data):
    """Every four bytes pick a place in a JSON document, and what to put there."""
    holder = [copy.deepcopy(document)]

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    for a, b, how, what in zip(*[iter(data[:24])] * 4, strict=False):
        if not (found := list(places(holder))[1:]):
            break
        (node, key), (other, name) = found[(a << 8 | b) % len(found)], found[(how << 8 | what) % len(found)]
        if how % 8 == 0:
            del node[key]
        elif how % 8 == 1 and isinstance(node, dict):
            node[str(ODD[what % len(ODD)])] = node.pop(key)
        else:
            node[key] = copy.deepcopy(other[name] if how % 8 == 2 else ODD[what % len(ODD)])
    return holder[0]


def spliced(original, data):
    """Every four bytes overwrite, insert or delete one."""
    result = bytearray(original)
    for a, b, how, what in zip(*[iter(data[:64])] * 4, strict=False):
        at = (a << 8 | b) % (len(result) or 1)
        result[at : at + (how % 8 != 0)] = bytes([what]) * (how % 8 != 1)
    return bytes(result)


def sign(folder, manifest):
    body = (
        b'",' + json.dumps({k: v for k, v in manifest.items() if k != "checksum"}, separators=(",", ":")).encode()[1:]
    )
    (folder / "manifest.json").write_bytes(b'{"checksum":"' + xxhash.xxh3_128_hexdigest(body).encode() + body)


def ours(part, folder, data):
    shutil.copytree(SAMPLES / "format-1/step-00000002", folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    file = min(folder.glob("*.index.json"))
    index = json.loads(file.read_text())
    if part == "index":
        index = edited(index, data)
    elif part == "header":
        record = index["packs"][0]
        whole, size = (folder / record["file"]).read_bytes(), record["header_size"]
        header = spliced(whole[:size].rstrip(), data).ljust(size)
        (folder / record["file"]).write_bytes(header + whole[size:])
        record["header_checksum"] = xxhash.xxh3_128_hexdigest(header)
    file.write_text(json.dumps(index))
    manifest["indexes"][0] = xxhash.xxh3_128_hexdigest(file.read_bytes())
    sign(folder, edited(manifest, data) if part == "manifest" else manifest)
    return folder


def theirs(name, change, folder, data):
    """`name` is a sample, or a file in one."""
    top = name.partition("/")[0]
    folder.mkdir()
    (shutil.copytree if "/" in name else shutil.copy)(SAMPLES / top, folder / top)
    (folder / name).write_bytes(change((SAMPLES / name).read_bytes(), data))
    return folder / top


def in_json(original, data):
    return json.dumps(edited(json.loads(original), data)).encode()


def in_header(original, data):
    end = 8 + int.from_bytes(original[:8], "little")
    return len(header := in_json(original[8:end], data)).to_bytes(8, "little") + header + original[end:]


def in_first_member(original, data, change=spliced):
    with zipfile.ZipFile(io.BytesIO(original)) as source, zipfile.ZipFile(out := io.BytesIO(), "w") as target:
        for number, name in enumerate(source.namelist()):
            target.writestr(name, source.read(name) if number else change(source.read(name), data))
    return out.getvalue()


def as_pickle(original, data):
    return in_first_member(original, data, lambda *_: pickle.PROTO + b"\x05" + data + pickle.STOP)


TARGETS = {part: functools.partial(ours, part) for part in ("manifest", "index", "header")} | {
    title: functools.partial(theirs, name, change)
    for title, name, change in [
        ("safetensors", "shards/a.safetensors", in_header),
        ("shards", "shards/model.safetensors.index.json", in_json),
        ("zip", "torch.pt", spliced),
        ("torch", "torch.pt", in_first_member),
        ("pickle", "torch.pt", as_pickle),
        ("legacy", "legacy.pt", spliced),
        ("npz", "arrays.npz", in_first_member),
        ("dcp", "dcp/.metadata", spliced),
        ("orbax", "orbax/_METADATA", in_json),
        ("zarr", "orbax/w/.zarray", in_json),
    ]
}
_watching = []


def _audit(event, args):
    if not _watching:
        return
    folder, offences = _watching
    if event == "open" and isinstance(args[0], str):
        if not os.path.realpath(args[0]).startswith(folder) and not args[0].endswith((".py", ".pyc", ".so")):
            offences.append(args[0])
    elif event.startswith(("os.system", "os.exec", "os.posix_spawn", "subprocess.", "socket.")):
        offences.append(event)


@functools.cache
def _prepare():
    import tensorstore  # noqa: F401

    import midrun

    for name in ("format-1", "shards", "torch.pt", "legacy.pt", "arrays.npz", "dcp", "orbax"):
        midrun.load(SAMPLES / name)  # so that what they import is there already
    sys.addaudithook(_audit)


def read_every_way(path):
    import midrun
    from midrun._checkpoint.api import open_source

    def leaves():
        with midrun.open(path) as opened:
            for leaf in (opened.metadata, opened.metrics, *opened.values()):
                np.asarray(leaf) if hasattr(leaf, "shape") else None

    def verify():
        if (reader := open_source(path, None)).format == "midrun":
            reader.verify(lambda size: None)

    def into():
        midrun.load(path, {"plain": {"tuple": (0, 0)}, "w": np.zeros((4, 6))}, allow_missing="**", allow_unused="**")

    refusals = 0
    for way in (lambda: midrun.load(path), leaves, verify, into):
        refusals += 1
        with suppress(midrun.CheckpointError):
            way()
            refusals -= 1
    return refusals


def attempt(target, data):
    """Returns how many of the ways to read it refused."""
    _prepare()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path, offences = TARGETS[target](Path(folder) / "c", data), []
        _watching[:] = os.path.realpath(folder), offences
        tracemalloc.start()
        try:
            refusals, peak = read_every_way(path), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            _watching.clear()
    assert not offences, offences
    assert peak < 128 << 20, peak
    return refusals


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["midrun"]):
        import midrun._io.formats.recognize  # noqa: F401

    titles = list(TARGETS)
    atheris.Setup(sys.argv, lambda data: attempt(titles[data[0] % len(titles)], data[1:]) if data else None)
    atheris.Fuzz()
