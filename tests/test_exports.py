"""Exports to Orbax and PEFT, read back by their own loaders. Those to Keras are in apart/keras_state.py."""

import json
import os
import tracemalloc
from unittest import mock

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_same, cli, damage, read_manifest, write_manifest
from torch import nn

import midrun
from midrun._io.formats import export_blocks


@pytest.fixture
def ocp():
    import orbax.checkpoint

    return orbax.checkpoint


def load_v1(path, target=None):
    from orbax.checkpoint import v1

    return (getattr(v1, "load", None) or v1.load_pytree)(path, target)


def plain(state):
    def each(leaf):
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return ["key", np.asarray(jax.random.key_data(leaf))] if is_key else np.asarray(leaf)

    return jax.tree.map(each, jax.tree.leaves(state))


# Orbax


def test_orbax_loads_every_kind_of_leaf_with_no_target(tmp_path, path, ocp, monkeypatch):
    monkeypatch.setattr(export_blocks, "BLOCK_BYTES", 64)
    rng = np.random.default_rng(0)
    kinds = ["float32", "float64", "int8", "uint64", "bool", "complex64", "bfloat16", "float8_e4m3fn", "int4"]
    state = {
        "arrays": {kind: rng.integers(7, size=(3, 7, 5)).astype(getattr(ml_dtypes, kind, kind)) for kind in kinds},
        "odd": {"a.b/c": np.array([-0.0, np.nan]), "zeros": np.zeros(40), "lone": np.array(2.5, "float32")},
        "plain": {"step": 7, "rate": 0.1, "done": True, "name": "é", "nothing": None, "list": [1, [2.0], {}, []]},
    }
    midrun.save(path, state)
    midrun.convert(path, out := tmp_path / "out", to="orbax")
    for loaded in (ocp.StandardCheckpointer().restore(out), load_v1(out), midrun.load(out)):
        assert jax.tree.structure(loaded) == jax.tree.structure(state)
        assert loaded["plain"] == state["plain"]
        assert_same(plain(loaded), plain(state))


def test_orbax_loads_a_training_state_into_a_sharded_target(tmp_path, path, ocp):
    import optax
    from flax.training.train_state import TrainState

    rows = jax.NamedSharding(jax.make_mesh((8,), ("x",)), jax.P("x"))
    train = TrainState.create(apply_fn=None, params={"w": jnp.arange(32.0).reshape(8, 4)}, tx=optax.adamw(0.1))
    state = {"train": train.apply_gradients(grads=train.params), "key": jax.random.key(3)}
    midrun.save(path, state)
    midrun.convert(path, out := tmp_path / "run/5/default", to="orbax")
    assert_same(load_v1(out)["key"], np.asarray(jax.random.key_data(state["key"])))
    target = {"train": jax.tree.map(lambda x: jax.device_put(x, rows) if np.ndim(x) else x, train)}
    target["key"] = jax.random.key(0)
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        managed = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(target))
    for loaded in (ocp.StandardCheckpointer().restore(out, target), load_v1(out, target), managed):
        assert loaded["train"].params["w"].sharding == rows
        assert_same(plain(loaded), plain(state))


def test_orbax_loads_an_nnx_model(tmp_path, path, ocp):
    from flax import nnx

    saved, fresh = (nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(seed))) for seed in (0, 1))
    midrun.save(path, saved)
    midrun.convert(path, tmp_path / "out", to="orbax")
    nnx.update(fresh, ocp.StandardCheckpointer().restore(tmp_path / "out", nnx.to_pure_dict(nnx.state(fresh))))
    assert_same(plain(nnx.state(fresh)), plain(nnx.state(saved)))


def test_what_orbax_cannot_hold(tmp_path, path):
    odd = {"big": 2**70, "set": {1}, "z": 1j, "raw": b"x", "text": np.array(["a"]), "a.b": 1, "a": {"b": 2}}
    midrun.save(path, {"w": np.ones(2), **odd})
    with pytest.raises(midrun.UnsupportedState, match="Orbax cannot hold 6 of the leaves") as raised:
        midrun.convert(path, tmp_path / "out", to="orbax")
    assert all(word in str(raised.value) for word in ("64 bits", "set", "complex", "bytes", "dtype", "as a.b has"))
    assert os.listdir(tmp_path) == [path.name]


def test_an_orbax_folder_is_replaced_whole_or_not_at_all(tmp_path, path, ocp):
    ocp.PyTreeCheckpointer().save(out := tmp_path / "out", {"old": jnp.ones(3)})
    before = {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}
    midrun.save(path, {"a": np.ones(4), "b": np.ones(4) * 2})
    midrun.save(tmp_path / "bad", {"a": np.ones(4), "b": np.ones(4) * 2})
    damage(tmp_path / "bad", "b")
    with pytest.raises(FileExistsError, match="already has"):
        midrun.convert(path, out, to="orbax")
    with pytest.raises(midrun.CorruptCheckpoint):
        midrun.convert(tmp_path / "bad", out, to="orbax", overwrite=True)
    assert {file: file.read_bytes() for file in out.rglob("*") if file.is_file()} == before
    midrun.convert(path, out, to="orbax", overwrite=True)
    assert_same(ocp.PyTreeCheckpointer().restore(out), midrun.load(path))
    assert not {"ocdbt.process_0", "_sharding"} & set(os.listdir(out))
    (out / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="has notes.txt, and this format needs a folder to itself"):
        midrun.convert(path, out, to="orbax", overwrite=True)


def test_orbax_in_a_bucket(tmp_path, path, server, url, ocp):
    midrun.save(path, state := {"w": np.arange(6.0), "step": 3})
    for _ in range(2):
        midrun.convert(path, url, to="orbax", overwrite=True)
    bucket, prefix = url.split("/", 3)[2:]
    for entry in server.client().list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"]:
        (file := tmp_path / entry["Key"]).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(server.client().get_object(Bucket=bucket, Key=entry["Key"])["Body"].read())
    assert_same(plain(ocp.StandardCheckpointer().restore(tmp_path / prefix)), plain(state))


def test_an_export_holds_only_a_part_of_an_array(tmp_path, path, monkeypatch):
    monkeypatch.setattr(export_blocks, "BLOCK_BYTES", 1 << 20)
    midrun.save(path, {"w": (large := np.arange(3 << 22, dtype="float32").reshape(3, -1))})
    tracemalloc.start()
    try:
        midrun.convert(path, tmp_path / "out", to="orbax")
        assert tracemalloc.get_traced_memory()[1] < large.nbytes / 2
    finally:
        tracemalloc.stop()
    assert np.array_equal(midrun.load(tmp_path / "out")["w"], large)


# PEFT

IDS = torch.tensor([[1, 5, 2, 7]])
CAUSAL = {"task_type": "CAUSAL_LM"}
LORA = {"r": 2, "lora_alpha": 5, "fan_in_fan_out": True}
METHODS = {
    "lora": ("LoraConfig", LORA),
    "dora, biases and a head": ("LoraConfig", LORA | {"use_dora": True, "bias": "all", "modules_to_save": ["ln_f"]}),
    "on the embedding": ("LoraConfig", {"target_modules": ["wpe"]}),
    "ia3": ("IA3Config", CAUSAL | {"fan_in_fan_out": True}),
    "vera": ("VeraConfig", {"r": 2, "fan_in_fan_out": True}),
    "prompt": ("PromptTuningConfig", CAUSAL | {"num_virtual_tokens": 2}),
    "prefix": ("PrefixTuningConfig", CAUSAL | {"num_virtual_tokens": 2}),
}


@pytest.fixture
def peft():
    import peft

    return peft


def base():
    import trainers

    torch.manual_seed(0)
    return trainers.gpt2()


def trained(model):
    with torch.no_grad():
        for each in model.parameters():
            each.add_(torch.rand_like(each) * each.requires_grad)
    return model


def logits(model):
    return model.eval()(input_ids=IDS).logits.detach()


@pytest.mark.libraries
@pytest.mark.parametrize("method", METHODS)
def test_peft_loads_the_adapter_of_a_loop(tmp_path, peft, method):
    from safetensors.torch import load_file

    kind, options = METHODS[method]
    model = trained(peft.get_peft_model(base(), getattr(peft, kind)(**options)))
    state, rng = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}, torch.get_rng_state()
    with midrun.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.resume(state)
        ckpt.save(1, state)
    assert torch.equal(torch.get_rng_state(), rng) and not model.peft_config["default"].inference_mode
    assert list(midrun.load(tmp_path / "run")["model"]) == list(model.state_dict())
    midrun.convert(tmp_path / "run", out := tmp_path / "out", to="peft")
    assert_same(logits(peft.PeftModel.from_pretrained(base(), out)), logits(model))
    assert not torch.equal(logits(model), logits(base()))
    model.save_pretrained(stock := tmp_path / "stock")
    assert_same(*(dict(sorted(load_file(each / "adapter_model.safetensors").items())) for each in (out, stock)))
    ours, theirs = (json.loads((each / "adapter_config.json").read_text()) for each in (out, stock))
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():  # PEFT lists a set in any order
        assert sorted(ours[key]) == sorted(value) if type(value) is list else ours[key] == value


@pytest.mark.libraries
def test_peft_gets_what_training_changed_in_the_base_model(tmp_path, path, peft):
    def net():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))

    model, x = peft.get_peft_model(net(), peft.LoraConfig(target_modules=["0"]), "mine"), torch.rand(8, 4)
    midrun.save(tmp_path / "before", model)
    model.base_model.model[2].requires_grad_()
    trained(model)(x)
    midrun.save(path, {"task": nn.ModuleDict({"net": torch.compile(model), "other": nn.Linear(1, 1)})})
    midrun.convert(path, tmp_path / "out", to="peft")
    assert_same(peft.PeftModel.from_pretrained(net(), tmp_path / "out").eval()(x).detach(), model.eval()(x).detach())


@pytest.mark.libraries
def test_peft_gets_embeddings_that_were_resized(tmp_path, path, peft):
    def grown(seed):
        model = type(base()).from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)
        model.resize_token_embeddings(40, mean_resizing=False)
        return model

    base().save_pretrained(tmp_path / "base")
    midrun.save(path, model := trained(peft.get_peft_model(grown(1), peft.LoraConfig(**LORA))))
    midrun.convert(path, tmp_path / "out", to="peft")
    assert_same(logits(peft.PeftModel.from_pretrained(grown(2), tmp_path / "out")), logits(model))


@pytest.mark.libraries
def test_several_peft_adapters(tmp_path, path, peft):
    model = trained(peft.get_peft_model(base(), peft.LoraConfig(**LORA)))
    expected = {"": logits(model)}
    model.add_adapter("other", peft.LoraConfig(**LORA | {"r": 3}))
    model.set_adapter("other")
    expected["other"] = logits(trained(model))
    midrun.save(path, {"a": model, "b": peft.get_peft_model(base(), peft.LoraConfig(**LORA))})
    with pytest.raises(midrun.UnsupportedState, match="2 PEFT models.*Select one of 'a', 'b'"):
        midrun.convert(path, out := tmp_path / "out", to="peft")
    for _ in range(2):
        midrun.convert(path, out, to="peft", select="a", overwrite=True)
    for name, output in expected.items():
        assert_same(logits(peft.PeftModel.from_pretrained(base(), out / name)), output)


@pytest.mark.libraries
def test_the_mean_of_peft_adapters(tmp_path, peft):
    model, weights = peft.get_peft_model(base(), peft.LoraConfig(**LORA)), []
    for name in "ab":
        midrun.save(tmp_path / name, {"model": trained(model), "name": name})
        assert "Wrote 4 leaves" in cli("convert", tmp_path / name, tmp_path / f"{name}-adapter", "--to", "peft")
        weights.append({key: each.double() for key, each in peft.get_peft_model_state_dict(model).items()})
    cli("average", tmp_path / "a", tmp_path / "b", tmp_path / "mean", "--select", "model", "--to", "peft")
    midrun.average([tmp_path / "a-adapter", tmp_path / "b-adapter"], tmp_path / "again", to="peft")
    loaded = peft.get_peft_model_state_dict(peft.PeftModel.from_pretrained(base(), tmp_path / "mean"))
    assert_same(loaded, {key: ((each + weights[1][key]) / 2).float() for key, each in weights[0].items()})
    assert_same(*(logits(peft.PeftModel.from_pretrained(base(), tmp_path / name)) for name in ("mean", "again")))


@pytest.mark.libraries
def test_what_peft_refuses(tmp_path, path, peft):
    model = peft.get_peft_model(base(), peft.LoraConfig(**LORA))
    encoder = peft.PromptEncoderConfig(**CAUSAL, num_virtual_tokens=2, encoder_hidden_size=4)
    midrun.save(path, {"model": model, "copy": model.state_dict(), "p": peft.get_peft_model(base(), encoder)})
    for options, message in [
        ({"select": "copy"}, "only its state_dict.*call its save_pretrained"),
        ({"select": "p"}, "computes the weights that it saves"),
        ({"select": "model/*lora_A*"}, "lacks 2 leaves of the PEFT adapter 'default'"),
        ({"rename": {"model": "net"}}, "Leave out rename"),
    ]:
        with pytest.raises((midrun.UnsupportedState, ValueError), match=message):
            midrun.convert(path, tmp_path / "out", to="peft", **options)
    fields = read_manifest(path)
    fields["tree"]["items"]["model"]["notes"]["peft"] = "{"
    write_manifest(path, fields)
    with pytest.raises(midrun.CorruptCheckpoint, match="note on the PEFT model is malformed"):
        midrun.convert(path, tmp_path / "out", to="peft", select="model")
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.libraries
def test_peft_loads_the_adapter_of_a_trainer(tmp_path, peft, request):
    import trainers
    from accelerate.state import AcceleratorState

    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    with mock.patch.dict(os.environ):
        trainer = trainers.attached(tmp_path, model=lambda: trainers.with_lora(modules_to_save=["ln_f"]), max_steps=2)
        trainer.train()
    midrun.convert(tmp_path, tmp_path / "out", to="peft")
    assert_same(logits(peft.PeftModel.from_pretrained(base(), tmp_path / "out")), logits(trainer.model))
    assert not torch.equal(logits(trainer.model), logits(base()))
    # As an earlier midrun saved it.
    fields = read_manifest(step := tmp_path / "checkpoint-2")
    del fields["tree"]["items"]["model"]["notes"]
    write_manifest(step, fields)
    with pytest.raises(midrun.UnsupportedState, match="earlier midrun.*convert .*/adapter_model.safetensors"):
        midrun.convert(step, tmp_path / "old", to="peft")
    midrun.convert(step / "adapter_model.safetensors", tmp_path / "old", to="peft")
    assert_same(logits(peft.PeftModel.from_pretrained(base(), tmp_path / "old")), logits(trainer.model))
