"""Other tools' files, each written or read by the real tool."""

import argparse
import json
import os
import pickle
import shutil
import subprocess
import warnings
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from jax.sharding import NamedSharding, PartitionSpec
from support import ROOT, assert_same, bits, python
from torch import nn

import midrun
from bench import launch
from midrun._io.formats import write_safetensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::FutureWarning")

W = np.arange(16 * 24, dtype="float32").reshape(16, 24)
ARRAYS = {"a.w": W, "half": W[0].astype(ml_dtypes.bfloat16), "count": np.array(3, "int32"), "mask": W[:2] > 5}


def tensors():
    return {
        name: torch.tensor(a.astype("float32")).bfloat16() if name == "half" else torch.tensor(a)
        for name, a in ARRAYS.items()
    }


def sharded(array, *spec):
    return jax.device_put(array, NamedSharding(jax.make_mesh((8,), ("x",)), PartitionSpec(*spec)))


def on_devices():
    return {name: sharded(array, "x") if name == "a.w" else jnp.array(array) for name, array in ARRAYS.items()}


def orbax_v0(path, **options):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(path, on_devices())


def orbax_v1(path, ocdbt):
    context = ocp.v1.Context(
        array_options=ocp.v1.options.ArrayOptions(saving=ocp.v1.options.ArrayOptions.Saving(use_ocdbt=ocdbt))
    )
    with context:
        ocp.v1.save(path, on_devices())


def npz(save, path):
    with open(path, "wb") as file:
        save(file, **{**ARRAYS, "a.w": np.asfortranarray(W), "half": ARRAYS["half"].astype(">f4")})


# No name has a suffix, since formats are told by their contents.
WRITERS = {
    "safetensors": lambda path: safetensors.torch.save_file(tensors(), path),
    "torch.save": lambda path: torch.save(tensors() | {"a.w": torch.tensor(W.T.copy()).T}, path),
    "torch.save, legacy": lambda path: torch.save(tensors(), path, _use_new_zipfile_serialization=False),
    "DCP": lambda path: dcp.save(tensors(), checkpoint_id=path),
    "Orbax v0": orbax_v0,
    "Orbax v0, no OCDBT": lambda path: orbax_v0(path, use_ocdbt=False),
    "Orbax v1": lambda path: orbax_v1(path, True),
    "Orbax v1, no OCDBT": lambda path: orbax_v1(path, False),
    "npz": lambda path: npz(np.savez, path),
    "npz, compressed": lambda path: npz(np.savez_compressed, path),
}


def assert_reads(place, kind):
    expected = ARRAYS | ({"half": ARRAYS["half"].astype("float32")} if "npz" in kind else {})
    assert_same(dict(sorted(midrun.load(place).items())), dict(sorted(expected.items())))
    leaf = midrun.open(place)["a.w"]
    assert (leaf.shape, leaf.dtype) == (W.shape, W.dtype)
    assert_same([leaf[3:11:2, ::-5], leaf[2, 3], leaf[:0]], [W[3:11:2, ::-5], W[2, 3], W[:0]])
    resharded = midrun.load(place, {"a.w": sharded(W * 0, None, "x")})["a.w"]
    assert (resharded.sharding.spec, bits(resharded)) == (PartitionSpec(None, "x"), bits(W))
    assert_same(
        midrun.load(place, {"w": torch.zeros(16, 24).double()}, rename={"a.*": "*"}, cast=True)["w"],
        torch.tensor(W).double(),
    )


@pytest.mark.parametrize("kind", WRITERS)
def test_each_format(path, kind):
    WRITERS[kind](path)
    assert_reads(path, kind)


@pytest.mark.parametrize("kind", ["safetensors", "torch.save", "DCP", "Orbax v1"])
def test_in_a_bucket(path, server, url, kind):
    WRITERS[kind](path)
    bucket, prefix = url.split("/", 3)[2:]
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        server.client().put_object(
            Bucket=bucket, Key=f"{prefix}/{file.relative_to(path.parent)}", Body=file.read_bytes()
        )
    assert_reads(f"{url}/ckpt", kind)


@pytest.mark.parametrize("kind", WRITERS)
def test_half_a_download(path, kind):
    WRITERS[kind](path)
    for file in (
        [path]
        if path.is_file()
        else [f for f in path.rglob("*") if f.is_file() and not f.name.endswith(("METADATA", "metadata", "_sharding"))]
    ):
        os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(midrun.CorruptCheckpoint, match="cannot be read" if "Orbax" in kind else "half-downloaded"):
        midrun.load(path)


def test_a_missing_chunk_of_orbax_is_not_zeros(path):
    orbax_v0(path, use_ocdbt=False)
    (path / "a.w/1.0").unlink()
    with pytest.raises(midrun.CorruptCheckpoint):
        midrun.load(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git-LFS pointer"),
        (b"\n<!DOCTYPE html><html>404</html>", "HTML"),
        (b"", "empty"),
        (b"some words, and no weights", "no format that midrun knows"),
        (pickle.dumps({"a": 1}), "not one of torch.save"),
    ],
)
def test_what_is_no_checkpoint(tmp_path, data, message):
    (tmp_path / "model.safetensors").write_bytes(data)
    for place in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(midrun.CheckpointError, match=message):
            midrun.load(place)


class Touches:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return os.mkdir, (str(self.file),)


@pytest.mark.parametrize("kind", ["zip", "legacy", "DCP", "npz"])
def test_a_pickle_is_never_run(tmp_path, path, kind):
    state = {"w": torch.ones(2), "odd": Touches(tmp_path / "ran")}
    if kind == "DCP":
        dcp.save(state, checkpoint_id=path)
    elif kind == "npz":
        np.savez(path := tmp_path / "a.npz", odd=np.array([state["odd"]]))
    else:
        torch.save(state, path, _use_new_zipfile_serialization=kind == "zip")
    with pytest.raises(midrun.CheckpointError, match="Python objects" if kind == "npz" else "pickled posix.mkdir"):
        midrun.load(path)["odd"]()
    assert not (tmp_path / "ran").exists()


def test_an_index_cannot_name_a_file_elsewhere(tmp_path, path):
    WRITERS["safetensors"](tmp_path / "other")
    path.mkdir()
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"half": "../other"}}))
    with pytest.raises(midrun.CorruptCheckpoint, match="outside its folder"):
        midrun.load(path)


def test_the_rest_of_a_torch_file(path):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    plain = {"ints": {1: [2.5, None, (b"x", {3})]}, "epoch": 2**70}
    others = {
        "args": argparse.Namespace(out=Path("a/b")),
        "best": np.float64(0.5),
        "rng": np.arange(3),
        "v": torch.__version__,
    }
    views = {
        "view": torch.arange(9)[2::3],
        "parameter": nn.Parameter(torch.ones(1)),
        "fp8": torch.ones(2).to(torch.float8_e5m2),
    }
    torch.save({"model": model.state_dict(), **plain, **others, **views}, path)
    fresh = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    assert_same(midrun.load(path, {"model": fresh})["model"].state_dict(), model.state_dict())
    loaded = midrun.load(path, select=[*plain, *others, *views])
    expected = plain | {"args": {"out": "a/b"}, "best": 0.5, "rng": np.arange(3), "v": str(torch.__version__)}
    assert_same(
        loaded,
        expected
        | {"view": np.array([2, 5, 8]), "parameter": np.ones(1, "f4"), "fp8": np.ones(2, ml_dtypes.float8_e5m2)},
    )


@pytest.mark.processes
def test_lightning(tmp_path):
    code = """
        import sys, lightning, torch
        class Net(lightning.LightningModule):
            def __init__(self, width):
                super().__init__()
                self.save_hyperparameters()
                self.fc = torch.nn.Linear(width, 1)
            def training_step(self, batch):
                return self.fc(batch).sum()
            def configure_optimizers(self):
                opt = torch.optim.Adam(self.parameters())
                return [opt], [torch.optim.lr_scheduler.MultiStepLR(opt, [1])]
        trainer = lightning.Trainer(max_epochs=1, default_root_dir=sys.argv[1], logger=False, accelerator="cpu")
        trainer.fit(Net(3), torch.utils.data.DataLoader(torch.ones(2, 3)))
    """
    python(code, tmp_path)
    [file] = tmp_path.rglob("*.ckpt")
    model = midrun.load(file, nn.ModuleDict({"fc": nn.Linear(3, 1)}), select="state_dict", rename={"state_dict": ""})
    assert_same(model.state_dict(), torch.load(file)["state_dict"])
    assert (midrun.open(file)["hyper_parameters/width"], midrun.open(file)["global_step"]) == (3, 2)
    model = nn.ModuleDict({"fc": nn.Linear(3, 1)})
    state = {"model": model, "opt": (opt := torch.optim.Adam(model.parameters()))}
    state["sched"] = torch.optim.lr_scheduler.MultiStepLR(opt, [1])
    assert midrun.Checkpointer(tmp_path / "run").resume(state, start_from=file)[1] == 2
    saved = torch.load(file)
    assert_same(model.state_dict(), saved["state_dict"])
    assert_same(opt.state_dict()["state"], saved["optimizer_states"][0]["state"])
    assert state["sched"].state_dict() == saved["lr_schedulers"][0]


@pytest.mark.processes
def test_dcp_of_two_processes(tmp_path, path):
    script = tmp_path / "save.py"
    script.write_text("""
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from bench.launch import leave_torch
dist.init_process_group("gloo")
w = distribute_tensor(torch.arange(35.0).view(5, 7), init_device_mesh("cpu", (2,)), [Shard(1)])
dcp.save({"model": {"fc.w": w}, "opt": {"groups": [{"lr": 0.1, "step": torch.tensor(3)}]}}, checkpoint_id=sys.argv[1])
leave_torch()
""")
    command, environment = launch.torchrun(2, script, path)
    subprocess.run(command, env=environment | {"PYTHONPATH": str(ROOT)}, check=True, timeout=120)
    whole = np.arange(35, dtype="float32").reshape(5, 7)
    assert_same(midrun.load(path), {"model": {"fc.w": whole}, "opt": {"groups": [{"lr": 0.1, "step": np.array(3)}]}})
    assert_same(midrun.open(path)["model/fc.w"][1:, 1::2], whole[1:, 1::2])


def test_a_run_of_orbax(path):
    state = {"key": jax.random.key(3), "items": [1, 2.5, "text", None], "empty": {}}
    with ocp.CheckpointManager(path) as manager:
        for step in (2, 10):
            items = {"state": ocp.args.PyTreeSave(state | {"step": step}), "info": ocp.args.JsonSave({"name": "a"})}
            manager.save(step, args=ocp.args.Composite(**items))
    assert (midrun.open(path).step, midrun.open(path, step=2)["state/step"]) == (10, 2)
    loaded = midrun.load(path, {"state": state | {"key": jax.random.key(0), "step": 0}, "info": {"name": ""}})
    assert loaded == {"state": state | {"step": 10}, "info": {"name": "a"}}
    with pytest.raises(midrun.CheckpointNotFound, match="2, 10"):
        midrun.open(path, step=3)


@pytest.mark.processes
def test_keras_files(tmp_path):
    code = """
        import sys, keras, numpy as np
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), keras.layers.Dense(2, dtype="bfloat16")])
        model.save(sys.argv[1] + "/m.keras"), model.save_weights(sys.argv[1] + "/m.weights.h5")
        np.savez(sys.argv[1] + "/m.npz", *(weight.astype("float32") for weight in model.get_weights()))
    """
    python(code, tmp_path)
    expected = np.load(tmp_path / "m.npz")
    for name in ("m.keras", "m.weights.h5"):
        saved = midrun.open(tmp_path / name)
        assert_same(saved["layers/dense/vars/0"][1:, ::2], expected["arr_0"][1:, ::2])
        assert_same(saved["layers/dense_1/vars/0"][...], expected["arr_2"].astype(ml_dtypes.bfloat16))
    assert midrun.open(tmp_path / "m.keras").metadata["config"]["class_name"] == "Sequential"


def gpt2():
    import transformers

    config = transformers.GPT2Config(
        n_layer=2, n_embd=16, n_head=2, n_positions=8, vocab_size=30, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.parametrize("shard", [10**9, 5000])
def test_hugging_face_in_and_out(tmp_path, shard, monkeypatch):
    model = gpt2()
    model.save_pretrained(tmp_path / "in", max_shard_size=shard)
    fresh = midrun.load(tmp_path / "in", gpt2(), allow_missing="lm_head.weight")
    assert_same(fresh.state_dict(), model.state_dict())

    monkeypatch.setattr(write_safetensors, "SHARD_BYTES", shard)
    midrun.save(tmp_path / "run", {"model": model, "step": 3})
    model.config.save_pretrained(tmp_path / "out")
    midrun.convert(tmp_path / "run", tmp_path / "out", to="huggingface", select="model")
    assert (tmp_path / "out/model.safetensors.index.json").exists() == (shard == 5000)
    monkeypatch.undo()
    midrun.convert(
        tmp_path / "out",
        shutil.copytree(tmp_path / "out", tmp_path / "half"),
        to="huggingface",
        dtype="bfloat16",
        overwrite=True,
    )
    assert sorted(os.listdir(tmp_path / "half")) == ["config.json", "model.safetensors"]
    for name, dtype in (("out", torch.float32), ("half", torch.bfloat16)):
        loaded, report = type(model).from_pretrained(tmp_path / name, output_loading_info=True, dtype=dtype)
        assert not any(report.values())
        assert_same(loaded.state_dict(), model.to(dtype).state_dict())


def test_export_for_torch(tmp_path, path):
    shared = torch.ones(3)
    plain = {1: [None, True, -(2**70), 0.1, "é", b"\xff", (1j, {2})], "none": {}}
    state = {
        "model": nn.BatchNorm1d(2).state_dict(),
        "tied": [shared, shared],
        "empty": torch.ones(0, 2),
        **tensors(),
        **plain,
    }
    midrun.save(path, state)
    midrun.convert(path, tmp_path / "a.pt")
    assert zipfile.ZipFile(tmp_path / "a.pt").testzip() is None
    for mmap in (False, True):
        with warnings.catch_warnings(action="error"):
            loaded = torch.load(tmp_path / "a.pt", weights_only=True, mmap=mmap)
        assert_same(loaded, state | {"model": dict(state["model"])})
        assert loaded["tied"][0].data_ptr() == loaded["tied"][1].data_ptr()
        assert loaded["a.w"].data_ptr() % 64 == 0


def test_to_safetensors_and_back_to_midrun(tmp_path, place):
    midrun.save(tmp_path / "first", {"params": on_devices(), "step": 1}, metadata={"a": 1})
    with pytest.raises(midrun.UnsupportedState, match="step +is no array"):
        midrun.convert(tmp_path / "first", f"{place}/a.safetensors")
    midrun.convert(tmp_path / "first", f"{place}/a.safetensors", select="params")
    with pytest.raises(FileExistsError):
        midrun.convert(tmp_path / "first", f"{place}/a.safetensors", select="params")
    if "://" not in place:
        assert os.listdir(place) == ["a.safetensors"]
        assert_same(
            dict(sorted(safetensors.torch.load_file(f"{place}/a.safetensors").items())), dict(sorted(tensors().items()))
        )
    midrun.convert(f"{place}/a.safetensors", f"{place}/back")
    assert_reads(f"{place}/back", "midrun")
    midrun.convert(tmp_path / "first", tmp_path / "copy")
    assert_same(midrun.load(tmp_path / "copy"), midrun.load(tmp_path / "first"))
    assert midrun.open(tmp_path / "copy").metadata == {"a": 1}


def test_large_arrays_in_parts(tmp_path):
    large = torch.rand(3, 1100, 1000)
    torch.save({"plain": large, "turned": large.permute(2, 0, 1)}, tmp_path / "a.pt")
    midrun.convert(tmp_path / "a.pt", tmp_path / "b")
    for name in ("a.pt", "b"):
        assert_same(midrun.load(tmp_path / name), {"plain": large.numpy(), "turned": large.permute(2, 0, 1).numpy()})


def test_what_convert_refuses(tmp_path, path):
    midrun.save(path, {"model": {"net": {"w": np.array([1e6, np.inf], "float32")}}})
    for name, options, message in [
        ("a.pt", {"dtype": "float16"}, "too large for float16"),
        ("b", {"dtype": "float16"}, "too large for float16"),
        ("a.npz", {}, "does not write .npz"),
        (path.name, {"to": "huggingface"}, "holds a midrun checkpoint"),
    ]:
        with pytest.raises((ValueError, FileExistsError), match=message):
            midrun.convert(path, tmp_path / name, **options)
    assert os.listdir(tmp_path) == [path.name]
    for options in ({}, {"rename": {"model": ""}}):
        midrun.convert(path, tmp_path / "a.safetensors", overwrite=True, dtype="bfloat16", **options)
        assert list(midrun.open(tmp_path / "a.safetensors")) == ["net.w"]


def test_an_optimizer_for_torch_and_from_it(tmp_path, path):
    def make():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        return {"model": model, "opt": torch.optim.Adam([{"params": layer.parameters()} for layer in model[::-1]])}

    state, fresh = make(), make()
    state["model"](torch.ones(2)).sum().backward()
    state["opt"].step()
    midrun.save(path, state)
    midrun.convert(path, tmp_path / "a.pt")
    fresh["opt"].load_state_dict(torch.load(tmp_path / "a.pt")["opt"])
    assert_same(fresh["opt"].state_dict(), state["opt"].state_dict())
    assert_same(midrun.load(tmp_path / "a.pt", make())["opt"].state_dict()["state"], state["opt"].state_dict()["state"])
    midrun.save(tmp_path / "copy", {"opt": state["opt"].state_dict()})
    with pytest.raises(midrun.StateMismatch, match="slots have no names"):
        midrun.load(tmp_path / "copy", {"opt": fresh["opt"]})


def test_optax_state_from_orbax(path):
    import optax

    state = optax.adamw(0.1).init({"w": jnp.ones(2)})
    with ocp.CheckpointManager(path) as manager:
        manager.save(1, args=ocp.args.StandardSave({"opt": state}))
    assert_same(midrun.load(path, {"opt": jax.tree.map(lambda leaf: leaf + 1, state)})["opt"], state)
    with pytest.raises(midrun.CheckpointError, match="run of Orbax's"):
        midrun.Checkpointer(path).resume({"opt": state})


def test_a_failure_among_the_shards_never_mixes_two_models(tmp_path, monkeypatch):
    monkeypatch.setattr("midrun._io.formats.write_safetensors.SHARD_BYTES", 100)
    for n in (1, 2):
        midrun.save(tmp_path / str(n), {name: np.full(100, n) for name in "abc"})
    midrun.convert(tmp_path / "1", tmp_path / "out", to="huggingface")
    real, moved = os.replace, []

    def once(*args):
        if moved:
            raise OSError(5, "I/O error")
        moved.append(real(*args))

    monkeypatch.setattr(os, "replace", once)
    with pytest.raises(midrun.CheckpointError, match="being replaced"):
        midrun.convert(tmp_path / "2", tmp_path / "out", to="huggingface", overwrite=True)
    with pytest.raises(midrun.CorruptCheckpoint, match="index"):
        midrun.load(tmp_path / "out")
