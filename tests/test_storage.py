"""The ways to the disk, and their fallbacks."""

import ctypes
import errno
import fcntl
import os
import threading
from unittest import mock

import nfs
import numpy as np
import pytest
from support import assert_same, damage, make_run, numbered, packs, python, resumed, through

import midrun
from midrun._array import slices
from midrun._io.formats.native import checksums
from midrun._io.storage import files

STATE = {"large": np.arange(3_000_001), "small": [np.full(n, n, np.uint8) for n in range(250)]}


def is_direct(descriptor):
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


def watch(monkeypatch, name, before):
    """Call `before` with the arguments of each `os.<name>`."""
    real = getattr(os, name)
    monkeypatch.setattr(os, name, lambda *args: (before(*args), real(*args))[1])


def refuse(code):
    def call(*args):
        raise OSError(code, os.strerror(code))

    return call


def test_cold_reads_go_around_the_cache_and_warm_ones_through_it(path, monkeypatch):
    writes, reads = set(), set()
    watch(monkeypatch, "pwrite", lambda descriptor, *_: writes.add(is_direct(descriptor)))
    watch(monkeypatch, "preadv", lambda descriptor, *_: reads.add(is_direct(descriptor)))
    midrun.save(path, STATE)
    if os.major(path.stat().st_dev) == 0:
        pytest.skip("needs a disk, and the temporary folder is not directly on one")
    assert_same(midrun.load(path), STATE)
    assert writes == reads == {True}
    packs(path)[0].read_bytes()
    reads.clear()
    assert_same(midrun.load(path), STATE)
    assert reads == {False}
    damage(path, "large", offset=9_000_000)
    with pytest.raises(midrun.CorruptCheckpoint, match="large fails its checksum"):
        midrun.load(path)


def test_direct_io_refused_at_once(path, monkeypatch):
    monkeypatch.setattr(fcntl, "fcntl", refuse(errno.EINVAL))
    monkeypatch.setattr(os, "posix_fallocate", refuse(errno.EOPNOTSUPP))
    assert_same(through(path, STATE), STATE)


def test_direct_io_refused_at_the_first_transfer(path, monkeypatch):
    for name in ("pwrite", "preadv"):
        watch(monkeypatch, name, lambda descriptor, *_: is_direct(descriptor) and refuse(errno.EINVAL)())
    assert_same(through(path, STATE), STATE)


def test_short_reads_and_writes(path, monkeypatch):
    write, read = os.pwrite, os.preadv
    monkeypatch.setattr(os, "pwrite", lambda descriptor, view, offset: write(descriptor, view[:65536], offset))
    monkeypatch.setattr(os, "preadv", lambda descriptor, views, offset: read(descriptor, [views[0][:65536]], offset))
    assert_same(through(path, STATE), STATE)


@pytest.mark.parametrize(
    ("link", "flock"), [(errno.EPERM, errno.ENOSYS), (errno.EACCES, 524)], ids=["FUSE", "Cray DVS"]
)
def test_no_hard_links_and_no_locks(path, monkeypatch, link, flock):
    monkeypatch.setattr(os, "link", refuse(link))
    monkeypatch.setattr(fcntl, "flock", refuse(flock))
    make_run(path, [1, 2])
    with midrun.Checkpointer(path) as ckpt:
        ckpt.resume(numbered(0), step=1)
        ckpt.save(3, numbered(3))
    assert resumed(path) == 3 and midrun.load(*path.glob("abandoned-*"))["n"] == 2


def test_everything_is_synced_before_the_commit_and_the_commit_after(tmp_path, monkeypatch):
    events = []
    watch(monkeypatch, "fsync", lambda descriptor: events.append(os.readlink(f"/proc/self/fd/{descriptor}")))
    watch(monkeypatch, "link", lambda *_: events.append("commit"))
    folder = tmp_path / "a/b"
    midrun.save(folder, STATE)
    [pack], [index] = packs(folder), folder.glob("*.index.json")
    draft = folder / f"{pack.name[:8]}.pending"
    expected = [tmp_path.parent, tmp_path, folder.parent, folder, pack, index, folder, draft, "commit", folder]
    assert events == list(map(str, expected))


def test_a_write_error_leaves_no_file_or_descriptor(path, monkeypatch):
    descriptors = os.listdir("/proc/self/fd")
    watch(monkeypatch, "pwrite", lambda _, __, offset: offset > 9_000_000 and refuse(errno.EIO)())
    with pytest.raises(midrun.CheckpointError, match="Input/output error"):
        midrun.save(path, STATE)
    assert not path.exists() and len(os.listdir("/proc/self/fd")) <= len(descriptors)


@pytest.mark.processes
def test_importing_and_reading_need_no_framework(path):
    import jax
    import torch

    midrun.save(path, {"torch": torch.ones(2, dtype=torch.bfloat16), "key": jax.random.key(0)})
    code = """
        import sys, midrun
        state = midrun.load(sys.argv[1])
        with midrun.Checkpointer(sys.argv[1] + "-run") as ckpt:
            ckpt.save(1, state), ckpt.resume(state)
        print(state["torch"].dtype, state["key"].dtype, {"torch", "jax", "flax", "grain"} & set(sys.modules))
    """
    assert python(code, path).stdout.strip() == "bfloat16 uint32 set()"


def test_where_fallocate_is_missing_glibc_does_not_write_each_page(path, monkeypatch):
    monkeypatch.setattr(files, "_fallocate", lambda: lambda *_: (ctypes.set_errno(errno.EOPNOTSUPP), -1)[1])
    monkeypatch.setattr(os, "posix_fallocate", refuse(errno.EIO))
    assert_same(through(path, STATE), STATE)


@pytest.mark.parametrize(
    ("owner", "name", "call"), [(os, "pwrite", "pwrite"), (os, "ftruncate", "ftruncate"), (os, "replace", "rename")]
)
@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOSYS, errno.EPERM])
def test_a_mounted_bucket_is_named_with_the_way_out(path, monkeypatch, owner, name, call, code):
    monkeypatch.setattr(os, "link", refuse(errno.EPERM))
    monkeypatch.setattr(owner, name, refuse(code))
    with pytest.raises(midrun.CheckpointError, match=f"refuses.*{call}.*s3://"):
        midrun.save(path, STATE)


@pytest.mark.processes
def test_under_a_limit_on_the_address_space(path):
    code = """
        import resource, sys, numpy as np, midrun
        state, used = np.ones(1 << 26), int(open("/proc/self/statm").read().split()[0]) * 4096
        resource.setrlimit(resource.RLIMIT_AS, (used + (400 << 20),) * 2)
        with midrun.Checkpointer(sys.argv[1], staging_limit=eval(sys.argv[2])) as ckpt:
            ckpt.save(1, state)
    """
    assert "Pass a smaller staging_limit=" in python(code, path, "1 << 30", status=1).stderr
    assert "too little free memory" in python(code, path, None, prefix=["env", "MALLOC_ARENA_MAX=1"]).stderr
    assert midrun.open(path)[""][-1] == 1


def test_a_slice_costs_by_the_slice(path, monkeypatch):
    def visits(rows):
        midrun.save(path, {"w": np.zeros((rows, 1 << 10), np.uint8)}, overwrite=True)
        with mock.patch.object(slices, "cover", wraps=slices.cover) as cover:
            assert not midrun.open(path)["w"][rows // 3].any()
        return cover.call_count

    monkeypatch.setattr(checksums, "BLOCK", 1 << 10)
    assert visits(1 << 14) < 3 * visits(1 << 7) < 200


@pytest.mark.processes
def test_a_reader_is_not_misled_by_a_cached_miss(path):
    path.mkdir()
    with nfs.mounted(str(path)) as missing:
        assert not os.path.exists(path / "step-00000002")
        python("import sys, midrun; c = midrun.Checkpointer(sys.argv[1]); c.save(1, 1), c.save(2, 2)", path)
        assert not os.path.exists(path / "step-00000002")
        # The cache expires a moment later.
        threading.Timer(0.3, missing.clear).start()
        assert midrun.load(path) == 2


@pytest.mark.processes
def test_windows_is_refused_at_import():
    code = "import sys; sys.platform = 'win32'; import midrun"
    assert "ImportError: midrun supports Linux and macOS" in python(code, status=1).stderr
