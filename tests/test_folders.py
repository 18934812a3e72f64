"""Folders as people have them."""

import os
import shutil
import subprocess

import fuzz
import numpy as np
import pytest
from support import TORTURE, UNPRIVILEGED, contents, make_run, numbered, python, resumed

import midrun


def carries_on(folder, steps):
    with midrun.Checkpointer(folder, keep=2, share_unchanged=True) as ckpt:
        assert ckpt.steps() == steps and ckpt.resume(numbered(0))[1] == steps[-1] == midrun.load(folder)["n"]
        ckpt.save(9, numbered(9))
    assert ckpt.steps() == [steps[-1], 9] and resumed(folder) == 9


@pytest.mark.parametrize(
    "name", ["my runs/café ü", "日本語", "a/", "./b//c/.", "../up", "~/run", "100% [x]*?#", "-x", "\udcff", "link/run"]
)
def test_names(tmp_path, monkeypatch, name):
    for folder in ("home", "here", "far"):
        (tmp_path / folder).mkdir()
    (tmp_path / "here/link").symlink_to("../far")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "here")
    make_run(name, [1, 2])
    carries_on(name, [1, 2])
    assert os.path.isdir(os.path.expanduser(name) + "/step-00000009")


def test_dots_after_a_link_mean_what_they_do_to_the_system(tmp_path):
    (tmp_path / "far/deep").mkdir(parents=True)
    (tmp_path / "link").symlink_to("far/deep")
    make_run(f"{tmp_path}/link/../run", [1])
    assert resumed(tmp_path / "far/run") == 1


@pytest.mark.processes
@pytest.mark.parametrize(
    "copy",
    [
        "cp -r a b",
        "cp -al a b",
        'cp -rs "$PWD/a" b',
        "mv a b",
        "ln -s a b",
        "mkdir b; tar -cC a . | tar -xC b",
        *["rsync -r a/ b"] * TORTURE,
    ],
)
def test_copies(tmp_path, copy):
    with midrun.Checkpointer(tmp_path / "a", share_unchanged=True) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, numbered(3) | {"w": np.full(1000, 3, np.float32)})
    before = contents(tmp_path / "a")
    subprocess.run(copy, shell=True, check=True, cwd=tmp_path)
    carries_on(tmp_path / "b", [1, 2, 3])
    assert copy.startswith(("mv", "ln")) or contents(tmp_path / "a") == before


@pytest.mark.processes
def test_a_run_of_links_goes_back_and_has_a_lock_of_its_own(tmp_path):
    make_run(tmp_path / "a", [1, 2])
    subprocess.run(["cp", "-rs", tmp_path / "a", tmp_path / "b"], check=True)
    with midrun.Checkpointer(tmp_path / "a") as a, midrun.Checkpointer(tmp_path / "b") as b:
        for ckpt, start in ((a, 2), (b, 1)):
            ckpt.resume(numbered(0), step=start)
            ckpt.save(3, numbered(3))
    assert a.steps() == [1, 2, 3] and b.steps() == [1, 3]
    assert midrun.load(next((tmp_path / "b").glob("abandoned-*")))["n"] == 2
    assert "damaged" not in cli("ls", tmp_path / "b")


@pytest.mark.parametrize("sample", ["format-1/step-00000002", "shards", "dcp", "orbax"])
@pytest.mark.parametrize("blobs", ["models--a--b/blobs", "blobs/ab", "models--a--b/snapshots/1/inner/data"])
def test_links_of_hugging_faces_cache_and_within_a_folder(tmp_path, sample, blobs):
    folder = shutil.copytree(fuzz.SAMPLES / sample, tmp_path / "models--a--b/snapshots/1/inner")
    (tmp_path / blobs).mkdir(parents=True)
    for number, file in enumerate([each for each in folder.rglob("*") if each.is_file()]):
        file.symlink_to(os.path.relpath(file.rename(tmp_path / blobs / f"blob{number}"), file.parent))
    assert midrun.load(folder)["w"].sum() == 276


def cli(*args, status=0):
    return python("import midrun.__main__", *args, status=status).stdout


@pytest.mark.exhaustive
@pytest.mark.parametrize("where", ["outside", "inside", "nowhere"])
def test_a_step_of_links_does_not_hold_up_its_run(tmp_path, where):
    make_run(run := tmp_path / "run", [1, 2, 3])
    for step in (1, 3):
        folder = run / f"step-{step:08d}"
        files, store = list(folder.iterdir()), folder / "data" if where == "inside" else tmp_path / f"store{step}"
        store.mkdir()
        for number, file in enumerate(files):
            file.symlink_to(file.rename(store / str(number)))
        if where == "nowhere":
            shutil.rmtree(store)
    assert "step-00000002: ok" in cli("verify", run, status=where != "inside")
    with midrun.Checkpointer(run, keep_best=("loss", "min", 1)) as ckpt:
        ckpt.resume(numbered(0), step=2)
        for step in (3, 4):
            ckpt.save(step, numbered(step), metrics={"loss": step})
    assert ckpt.steps()[-2:] == [3, 4] and resumed(run) == 4
    [aside] = run.glob("abandoned-*")
    assert (aside / "manifest.json").is_symlink() if where != "inside" else midrun.load(aside)["n"] == 3


@pytest.mark.processes
@pytest.mark.parametrize("link", ["ln -s", "cp -rs"])
def test_an_abandoned_step_that_a_link_brought_back_is_not_lost(path, link):
    def go_back():
        with midrun.Checkpointer(path) as ckpt:
            ckpt.resume(numbered(0), step=1)
            ckpt.save(2, numbered(2))

    make_run(path, [1, 3])
    go_back()
    [aside] = path.glob("abandoned-*")
    subprocess.run([*link.split(), aside, path / "step-00000003"], check=True)
    cli("prune", path, "--abandoned")
    assert resumed(path) == 3
    go_back()
    assert resumed(path) == 2 and midrun.load(aside)["n"] == 3


@pytest.mark.parametrize("name", ["link", "link/run"])
def test_a_link_to_a_disk_that_is_not_mounted_is_no_fresh_run(tmp_path, name):
    (tmp_path / "link").symlink_to("unmounted")
    for use in (resumed, midrun.load, lambda path: midrun.save(path, 1)):
        with pytest.raises(midrun.CheckpointNotFound, match="link to unmounted, which does not exist"):
            use(tmp_path / name)


def test_a_link_that_the_user_names_is_followed(tmp_path):
    for folder in ("far", "here"):
        (tmp_path / folder).mkdir()
    np.savez(tmp_path / "far/3.npz", w=np.ones(5 << 20))
    (tmp_path / "here/best.npz").symlink_to("../far/3.npz")
    assert midrun.load(tmp_path / "here/best.npz")["w"].sum() == 5 << 20


def test_stray_files(path):
    make_run(path, [1, 2])
    for folder in (path, *path.glob("step-*")):
        for name in [*(f"._{each.name}" for each in folder.iterdir()), ".DS_Store", "Thumbs.db", "manifest.json~"]:
            (folder / name).write_bytes(b"\0\5\26\7")
        (folder / ".ipynb_checkpoints").mkdir()
    shutil.copytree(path / "step-00000002", path / "step-00000002 copy")
    (path / "step-00000007").touch()
    carries_on(path, [1, 2])
    assert (path / "step-00000001/.DS_Store").exists()


@pytest.mark.processes
def test_a_read_only_copy(tmp_path):
    make_run(tmp_path / "run", [1, 2])
    subprocess.run(["chmod", "-R", "a-w", tmp_path / "run"], check=True)
    code = """
        import sys, numpy as np, midrun, pytest
        with midrun.Checkpointer(sys.argv[1]) as ckpt:
            state, step = ckpt.resume({"w": np.zeros(1000, np.float32), "n": 0})
            assert step == state["n"] == midrun.open(sys.argv[1])["w"][0] == 2
            with pytest.raises(midrun.CheckpointError, match="Check the permissions"):
                ckpt.save(3, state)
    """
    python(code, tmp_path / "run", prefix=UNPRIVILEGED)


@pytest.mark.processes
def test_nothing_of_linuxs_own_is_needed(path):
    code = """
        import builtins, mmap, os, signal, sys, numpy as np
        linux = "O_DIRECT posix_fallocate posix_fadvise preadv pwritev fdatasync sched_getaffinity memfd_create"
        for name in linux.split():
            vars(os).pop(name, None)
        for name in [name for name in vars(mmap) if name.startswith(("MADV_", "MAP_POPULATE"))]:
            delattr(mmap, name)
        def no_proc(event, args):
            if event == "open" and str(args[0]).startswith(("/proc", "/sys")):
                raise FileNotFoundError(args[0])
        sys.addaudithook(no_proc)
        import midrun
        with midrun.Checkpointer(sys.argv[1], share_unchanged=True, keep=1) as ckpt:
            for step in (1, 2, 3):
                ckpt.save(step, {"w": np.ones(3_000_000), "n": step})
        assert midrun.load(sys.argv[1])["w"].sum() == 3_000_000
    """
    assert not python(code, path).stderr
