"""Keras objects in a state, and `load_model`. Run on each backend."""

import contextlib
import dataclasses
import json
import os
import re
import sys
import warnings
import zipfile

import keras
import numpy as np
import pytest
from keras import layers
from keras_models import X, Y, on_jax, on_torch, output, small, trained, values
from support import assert_same, cli, damage, data_bytes, flip, python, read_manifest, through, write_manifest

import midrun


@keras.saving.register_keras_serializable()
class Attends(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.blocks = [layers.MultiHeadAttention(2, 4, dropout=0.1), {"out": layers.Dense(4)}]
        self.scale = keras.Variable(np.float32(np.random.rand()))

    def build(self, shape):
        self.blocks[0].build((None, 1, 8), (None, 1, 8))
        self.blocks[1]["out"].build(shape)

    def call(self, x):
        return self.blocks[1]["out"](self.blocks[0](x[:, None], x[:, None])[:, 0]) * self.scale


def attends():
    model = Attends()
    model(X)
    model.compile("adam", "mse")
    return model


def twins():
    """Both halves have the path d/kernel, and one layer is used twice."""
    shared, start = layers.Dense(8), keras.Input((8,))
    x = start
    for _ in range(2):
        inner = keras.Input((8,))
        x = keras.Model(inner, shared(layers.Dense(8, name="d")(inner)))(x)
    model = keras.Model(start, layers.Dense(4)(x))
    model.compile("adam", "mse")
    return model


def test_stored_names(path):
    small()  # which moves Keras's counters on
    midrun.save(path, {"model": trained(small(keras.optimizers.SGD(momentum=0.9))), "other": attends()})
    trainable = ["dense/kernel", "dense/bias", "batch_normalization/gamma", "batch_normalization/beta"]
    trainable += ["dense_1/kernel", "dense_1/bias"]
    others = ["batch_normalization/moving_mean", "batch_normalization/moving_variance", "dropout/seed_generator"]
    denses = ["blocks/1/out", *(f"blocks/0/{name}_dense" for name in ("query", "key", "value", "output"))]
    assert set(midrun.open(path)) == {
        *(f"model/weights/{name}" for name in trainable + others),
        *(f"model/optimizer/slots/{name}/momentum" for name in trainable),
        *(f"{at}/optimizer/{name}" for at in ("model", "other") for name in ("iteration", "learning_rate", "trains")),
        *(f"other/weights/{dense}/{name}" for dense in denses for name in ("kernel", "bias")),
        *("other/weights/scale", "other/weights/blocks/0/dropout_layer/seed_generator", "model/config", "other/config"),
    }


@pytest.mark.parametrize("make", [small, attends, twins])
def test_into_a_model_that_was_built_later(path, make):
    model, fresh = trained(make()), make()
    assert through(path, {"model": model}, {"model": fresh})["model"] is fresh
    assert_same(values(fresh), values(model))
    assert_same(output(fresh), output(model))


@pytest.mark.parametrize(
    "make",
    [
        *(
            getattr(keras.optimizers, name)
            for name in ["Adafactor", "AdamW", "Ftrl", "Lamb", "Lion", "Muon", "Nadam", "RMSprop"]
        ),
        lambda: keras.optimizers.Adam(amsgrad=True, use_ema=True, gradient_accumulation_steps=3),
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()),
    ],
)
def test_every_slot_is_named_after_its_weight(path, make):
    model, fresh = small(make()), small(make())
    model.optimizer.build(model.trainable_variables)
    for number, variable in enumerate(model.optimizer.variables):
        variable.assign(np.full(variable.shape, number))
    assert_same(values(through(path, model, fresh)), values(model))
    arrays = [name for name, leaf in midrun.open(path).items() if getattr(leaf, "shape", ())]
    assert all("/slots/" in name or name.startswith("weights/") for name in arrays)


def test_an_optimizer_by_itself(path):
    def make():
        return {"opt": keras.optimizers.Adam(), "net": small(None), "seed": keras.random.SeedGenerator()}

    state, fresh = make(), make()
    variables = state["net"].layers[0].trainable_variables
    state["opt"].apply([keras.ops.ones(v.shape) for v in variables], variables)
    through(path, state, fresh)
    assert "opt/slots/net/weights/dense/kernel/velocity" in midrun.open(path)
    assert_same(values(fresh["opt"]), values(state["opt"]))
    assert_same(*(keras.ops.convert_to_numpy(each["seed"].state) for each in (state, fresh)))
    with pytest.raises(midrun.StateMismatch, match="is not built.*\n.*optimizer.build"):
        midrun.load(path, {"opt": keras.optimizers.Adam()})


def test_freezing_changes_no_name(path):
    model, fresh = trained(small()), small(None)
    fresh.layers[0].trainable = False
    with pytest.raises(midrun.StateMismatch, match="Compile the model first"):
        through(path, model, fresh)
    assert_same(output(midrun.load(path, fresh, allow_unused="optimizer")), output(model))


def test_a_change_of_backend(path, tmp_path, monkeypatch):
    model = trained(small())
    midrun.save(path, model)
    monkeypatch.setenv("KERAS_BACKEND", "jax" if os.environ["KERAS_BACKEND"] == "torch" else "torch")
    code = "import midrun, sys; midrun.save(sys.argv[2], midrun.keras.load_model(sys.argv[1], optimizer=True))"
    python(code, path, tmp_path / "other")
    assert_same(values(midrun.load(tmp_path / "other", small())), values(model))


def test_a_mismatch_leaves_the_model_as_it_was(path):
    fresh = small(width=12)
    before = values(fresh)
    with pytest.raises(
        midrun.StateMismatch, match=r"weights/dense/kernel +saved float32\[8, 16\], target float32\[8, 12\]"
    ):
        through(path, trained(small()), fresh)
    assert_same(values(fresh), before)
    trained(fresh)


def test_damage_falls_back_and_leaves_a_usable_model(tmp_path):
    model = small()
    with midrun.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, trained(model))
        expected = values(model)
        ckpt.save(2, trained(model))
    damage(tmp_path / "step-00000002", "weights/dense_1/kernel")
    with pytest.warns(UserWarning, match="damaged"):
        assert_same(values(midrun.Checkpointer(tmp_path).resume(small())[0]), expected)


def test_a_shared_layer_is_stored_once(path):
    model = twins()
    midrun.save(path, model)
    assert data_bytes(path) == sum(value.nbytes for value in values(model))


def test_an_unbuilt_layer_is_named(path):
    model = attends()
    model._tracker.unlock()
    model.spare = layers.Dense(3)
    with pytest.raises(midrun.UnsupportedState, match="not built: spare"):
        midrun.save(path, model)
    midrun.save(path, attends())
    with pytest.raises(midrun.UnsupportedState, match="not built: spare"):
        midrun.keras.load_model(path, model=model)


def test_an_adapted_normalization(path):
    def make():
        return keras.Sequential([keras.Input((8,)), layers.Normalization(), layers.Dense(4)])

    model, fresh = make(), make()
    model.layers[0].adapt(X + 5)
    for each in (model, fresh):
        each.predict(X, verbose=0)
        each.compile("sgd", "mse")
        each.train_on_batch(X, Y)
    assert_same(through(path, model, fresh).predict(X, verbose=0), model.predict(X, verbose=0))
    assert_same(values(trained(fresh)), values(trained(model)))


def test_the_global_seed_generator(tmp_path):
    keras.random.normal((2,))
    with midrun.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {})
    expected = keras.ops.convert_to_numpy(keras.random.normal((2,)))
    midrun.Checkpointer(tmp_path).resume({})
    assert_same(keras.ops.convert_to_numpy(keras.random.normal((2,))), expected)


@on_torch
def test_a_wrapped_torch_module(path):
    import torch

    def make():
        inner = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.BatchNorm1d(4))
        model = keras.Sequential([keras.Input((8,)), layers.TorchModuleWrapper(inner)])
        model.compile("adam", "mse")
        return model, inner

    (model, inner), (fresh, fresh_inner) = make(), make()
    assert_same(values(through(path, trained(model), fresh)), values(model))
    assert_same(fresh_inner.state_dict(), inner.state_dict())
    assert midrun.open(path)["config"] is None  # which would hold a pickle
    assert "optimizer/slots/torch_module_wrapper/module/0.weight/momentum" in midrun.open(path)


def distributed(kind):
    from keras import distribution

    if kind == "data":
        return distribution.DataParallel()
    layouts = distribution.LayoutMap(distribution.DeviceMesh(kind, ["batch", "model"], distribution.list_devices()))
    layouts[".*dense.*/kernel"] = (None, "model")
    return distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")


@on_jax
@pytest.mark.parametrize("way", ["state", "load_model"])
@pytest.mark.parametrize(("before", "after"), [("data", "data"), ((2, 4), (4, 2)), ("data", (2, 4))])
def test_into_each_variables_sharding(path, way, before, after):
    with distributed(before).scope():
        model = trained(small())
        midrun.save(path, model)
        expected = output(model)
    with distributed(after).scope():
        fresh = small()
        fresh.optimizer.build(fresh.trainable_variables)
        variables = [*fresh.variables, *fresh.optimizer.variables]
        old = [variable.value for variable in variables]
        midrun.load(path, fresh) if way == "state" else midrun.keras.load_model(path, model=fresh, optimizer=True)
        for variable, was in zip(variables, old, strict=True):
            assert variable.value is not was
            assert variable.value.sharding == was.sharding
        kernel = fresh.layers[0].kernel.value
        assert len(kernel.devices()) == 8
        assert kernel.sharding.shard_shape(kernel.shape) == (8, 16 if after == "data" else 16 // after[1])
        assert_same(values(fresh), values(model))
        np.testing.assert_allclose(output(fresh), expected, atol=1e-5)
        trained(fresh)


def test_a_restore_needs_the_largest_variable_and_little_more(path):
    code = """
        import sys, keras, midrun
        from bench.memory import extra_mib
        dense = [keras.layers.Dense(2048, kernel_initializer="ones") for _ in range(24)]
        model = keras.Sequential([keras.Input((2048,)), *dense])
        model.predict(keras.ops.ones((1, 2048)), verbose=0)
        midrun.save(sys.argv[1], model)
        print(extra_mib(lambda: midrun.load(sys.argv[1], model)))
    """
    assert float(python(code, path).stdout) <= 16 + 128  # of 384 MiB


@pytest.mark.parametrize("make", [small, attends])
def test_load_model_rebuilds_it(path, make):
    model = trained(make())
    midrun.save(path, {"deep": [model], "step": 3})
    loaded = midrun.keras.load_model(path)
    assert not loaded.compiled
    assert_same(values(loaded), values(model)[: len(model.variables)])
    assert_same(output(loaded), output(model))
    assert json.dumps(loaded.get_config()) == json.dumps(model.get_config())
    stored = re.sub(r', "shared_object_id": \d+', "", json.dumps(midrun.keras.load_config(path)))
    assert stored == json.dumps(keras.saving.serialize_keras_object(model))
    assert_same(values(midrun.keras.load_model(path, optimizer=True)), values(model))
    assert int(midrun.keras.load_model(path, compile=True).optimizer.iterations) == 0


def decaying():
    return small(keras.optimizers.Adam(keras.optimizers.schedules.PolynomialDecay(0.1, 100, 0.01)))


@pytest.mark.parametrize(
    ("switches", "expected"),
    [
        ({"optimizer": True}, (100, 0.01, 2)),
        ({"initial_epoch": True}, (0, 0.1, 2)),
        ({"optimizer": True, "initial_epoch": False}, (100, 0.01, None)),
        ({"optimizer": True, "iterations": False}, (0, 0.1, 2)),
        ({}, (0, 0.1, None)),
    ],
)
def test_the_switches_of_load_model(tmp_path, switches, expected):
    model = decaying()
    model.optimizer.iterations.assign(98)
    model.fit(X, Y, 40, epochs=2, verbose=0, callbacks=[midrun.keras.Checkpoint(tmp_path)])
    loaded = midrun.keras.load_model(tmp_path, model=decaying(), **switches)
    optimizer = loaded.optimizer
    assert (int(optimizer.iterations), round(float(optimizer.learning_rate), 4), loaded._initial_epoch) == expected
    assert_same(output(loaded), output(model))
    if switches == {"optimizer": True}:
        assert [loaded.fit(X, Y, 40, epochs=3, verbose=0).epoch for _ in range(2)] == [[2], [0, 1, 2]]


@pytest.mark.parametrize("load", [midrun.keras.load_model, midrun.keras.load_config])
def test_which_step_and_which_model(tmp_path, load):
    with pytest.raises(FileNotFoundError):
        load(tmp_path)
    with midrun.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"a": small(width=5)})
        ckpt.wait()
        load(tmp_path)
        ckpt.save(2, {"a": small(width=6), "b": small(width=7)})
    with pytest.raises(midrun.CheckpointNotFound, match="1, 2"):
        load(tmp_path, step=3)
    with pytest.raises(midrun.StateMismatch, match=r"name=, one of \['a', 'b'\]"):
        load(tmp_path)
    for options, width in [({"step": 1}, 5), ({"name": "b"}, 7)]:
        loaded = load(tmp_path, **options)
        assert (loaded["config"] if isinstance(loaded, dict) else loaded.get_config())["layers"][1]["config"][
            "units"
        ] == width


def test_what_load_model_refuses(path):
    midrun.save(path, twins())
    with pytest.raises(midrun.StateMismatch, match="rebuilds apart"):
        midrun.keras.load_model(path)
    midrun.save(path, small(None), overwrite=True)
    with pytest.raises(ValueError, match="Compile it"):
        midrun.keras.load_model(path, optimizer=True)
    with warnings.catch_warnings(action="ignore"):
        midrun.save(
            path, keras.Sequential([keras.Input((8,)), layers.Lambda(lambda x: x), layers.Dense(2)]), overwrite=True
        )
    with pytest.raises(midrun.StateMismatch, match="without a config"):
        midrun.keras.load_model(path)


def test_a_config_is_read_in_safe_mode(path):
    @dataclasses.dataclass
    class LikeAModel:
        config: str
        weights: dict

    model = keras.Sequential([keras.Input((8,)), layers.Lambda(lambda x: x), layers.Dense(2)])
    with warnings.catch_warnings(action="ignore"):
        text = json.dumps(keras.saving.serialize_keras_object(model))
    midrun.save(path, LikeAModel(text, {}))
    with pytest.raises((ValueError, TypeError), match="safe_mode"):
        midrun.keras.load_model(path)


def test_heads_in_another_order(path):
    def make(order):
        start = keras.Input((8,))
        return keras.Model(start, [layers.Dense(4)(start) for _ in range(2)][::order])

    model = make(1)
    assert_same(*(keras.ops.convert_to_numpy(each) for each in (through(path, model, make(-1))(X)[1], model(X)[0])))


def test_the_optimizer_of_an_inner_model(path):
    def make():
        inner = small()
        return keras.Sequential([keras.Input((8,)), inner]), inner

    (model, inner), (fresh, fresh_inner) = make(), make()
    trained(inner)
    through(path, model, fresh)
    assert_same(values(fresh_inner), values(inner))


def test_bare_variables_and_metrics(path):
    def make(order):
        state = {"v": [keras.Variable(1.0), keras.Variable(1.0)], "opt": keras.optimizers.SGD(momentum=0.5)}
        state["opt"].build(state["v"][::order])
        return state | {"mean": keras.metrics.Mean()}

    state, fresh = make(1), make(-1)
    state["opt"].apply([keras.ops.convert_to_tensor(n) for n in (1.0, 2.0)], state["v"])
    state["mean"](3.0)
    through(path, state, fresh)
    assert [float(slot) for slot in fresh["opt"].momentums] == [float(slot) for slot in state["opt"].momentums[::-1]]
    assert float(fresh["mean"].result()) == 3


def test_loss_scaling_renames_no_slot(path):
    model = trained(small())
    scaled = through(
        path,
        model,
        small(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())),
        allow_missing="optimizer/loss_scale",
    )
    assert_same(values(scaled.optimizer.inner_optimizer), values(model.optimizer))


@on_torch
def test_a_torch_buffer_on_a_layer(path):
    import torch

    def make():
        model = small(None)
        model.layers[0].register_buffer("seen", torch.rand(3))
        return model

    model = make()
    assert_same(through(path, model, make()).layers[0].seen, model.layers[0].seen)


class Inner(layers.Layer):
    def __init__(self):
        super().__init__()
        self.parts = [layers.Dense(8, activity_regularizer="l2"), layers.BatchNormalization(), layers.Dropout(0.3)]
        self.parts += [layers.Dropout(0.2, seed=1), layers.Dense(8, "tanh")]

    def call(self, x):
        RUNS.append(midrun.is_recomputing())
        for part in self.parts:
            x = part(x)
        return x


class Outer(keras.Model):
    def __init__(self, way):
        super().__init__()
        self.inner, self.head, self.way = Inner(), layers.Dense(4), way

    def call(self, x):
        return self.head(self.way(self.inner, self.way(self.inner, x)))


RUNS = []


def functional(wrap):
    start, inner = keras.Input((8,)), wrap(Inner())
    return keras.Model(start, layers.Dense(4)(inner(inner(start))))


@pytest.mark.parametrize(("form", "policy"), [("subclass", "mixed_bfloat16"), ("functional", "float32")])
def test_recompute_trains_the_same(form, policy):
    def run(recomputes):
        keras.utils.set_random_seed(0)
        if form == "subclass":
            model = Outer(midrun.recompute if recomputes else lambda layer, x: layer(x))
        else:
            model = functional(midrun.recomputed if recomputes else lambda layer: layer)
        model.compile("sgd", "mse")
        RUNS.clear()
        return model.fit(X, Y, 20, epochs=2, verbose=0).history, values(model), output(model).astype("float32")

    keras.config.set_dtype_policy(policy)
    try:
        if keras.backend.backend() == "jax":
            # XLA fuses a program with a barrier otherwise, and so rounds otherwise.
            for ours, plain in zip(run(True)[1], run(False)[1], strict=True) if policy == "float32" else ():
                np.testing.assert_allclose(ours, plain, atol=1e-6)
        with sys.modules["jax"].disable_jit() if keras.backend.backend() == "jax" else contextlib.nullcontext():
            expected = run(False)
            assert_same(run(True), expected)
    finally:
        keras.config.set_dtype_policy("float32")
    assert any(RUNS) == (keras.backend.backend() == "torch")


@on_jax
def test_recompute_under_jit_keeps_less_and_passes_masks_on():
    import jax
    from jax._src.ad_checkpoint import saved_residuals
    from keras.src.backend.common.masking import get_keras_mask

    def kept(model):
        def loss(weights):
            return model.stateless_call(weights, model.non_trainable_variables, X, training=True)[0].sum()

        weights = [variable.value for variable in model.trainable_variables]
        jax.jit(jax.grad(loss))(weights)
        return sum(shape.size for shape, _ in saved_residuals(loss, weights) if shape.shape[:1] == (40,))

    assert kept(functional(midrun.recomputed)) <= 3 * X.size < kept(functional(lambda layer: layer)) / 3
    embedding, tokens = layers.Embedding(5, 2, mask_zero=True), np.array([[1, 0]])
    embedding(tokens)
    mask = jax.jit(lambda tokens: get_keras_mask(midrun.recompute(embedding, tokens)))(tokens)
    assert mask.tolist() == [[True, False]]
    start = keras.Input((2,), dtype="int32")
    inner = midrun.recomputed(keras.Sequential([layers.Dense(2)]))
    model = keras.Model(start, layers.GlobalAveragePooling1D()(inner(embedding(start))))
    np.testing.assert_allclose(model.predict(tokens, verbose=0), model(tokens), atol=1e-6)


def test_recompute_of_symbolic_inputs_is_refused():
    with pytest.raises(TypeError, match=r"recomputed\(layer\)"):
        midrun.recompute(layers.Dense(2), keras.Input((8,)))


# Keras's own files


def nested():
    """Functional, around a Sequential and a layer that is used twice."""
    start, twice = keras.Input((8,)), layers.Dense(8)
    normalized = layers.Normalization()
    normalized.adapt(X)
    model = keras.Model(start, small(None)(twice(twice(normalized(start)))))
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()), "mse")
    return model


def stepped(model):
    """As if it had been trained, without compiling a step."""
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    for number, variable in enumerate((*model.weights, *model.optimizer.variables)):
        variable.assign(np.random.rand(*variable.shape) + number)
    for layer in model.layers:
        getattr(layer, "finalize_state", lambda: None)()
    return model


def kept_by_keras(model, optimizer=True):
    variables = (*model.weights, *(model.optimizer.variables if optimizer else ()))
    return [np.array(keras.ops.convert_to_numpy(each)) for each in variables]


@pytest.mark.filterwarnings("error:Skipping")
@pytest.mark.parametrize("make", [small, nested, attends])
def test_keras_reads_an_export_and_midrun_reads_keras(tmp_path, path, make):
    model = stepped(make())
    midrun.save(path, {"model": model, "step": 3})
    model.save(tmp_path / "stock.keras")
    midrun.convert(path, tmp_path / "a.keras")
    cli("convert", path, tmp_path / "a.weights.h5", "--select", "model")
    assert_same(midrun.load(tmp_path / "a.keras"), midrun.load(tmp_path / "stock.keras"))
    (filled := stepped(make())).load_weights(tmp_path / "a.weights.h5")
    for loaded in (
        filled,
        keras.saving.load_model(tmp_path / "a.keras"),
        midrun.keras.load_model(tmp_path / "stock.keras", optimizer=True),
        midrun.keras.load_model(tmp_path / "a.weights.h5", model=make(), optimizer=True),
    ):
        assert_same(kept_by_keras(loaded), kept_by_keras(model))
        assert_same(output(loaded), output(model))


@pytest.mark.filterwarnings("error:Skipping")
def test_keras_files_with_less_or_other_than_was_saved(tmp_path):
    models = [stepped(small()) for _ in "ab"]
    for name, model in zip("ab", models, strict=True):
        midrun.save(tmp_path / name, {"model": model})
        model.save(tmp_path / f"{name}.keras")
    weights = kept_by_keras(models[0], optimizer=False)
    midrun.convert(tmp_path / "a", tmp_path / "half.keras", select=["model/weights", "model/config"], dtype="bfloat16")
    loaded = keras.saving.load_model(tmp_path / "half.keras")
    assert not loaded.compiled
    assert_same(loaded.get_weights(), [each.astype("bfloat16").astype("float32") for each in weights])
    loaded = midrun.keras.load_model(tmp_path / "a.keras")
    assert not loaded.compiled
    assert_same(loaded.get_weights(), weights)
    assert midrun.keras.load_config(tmp_path / "a.keras")["class_name"] == "Sequential"
    mean = [((a.astype("f8") + b) / 2).astype("f4") for a, b in zip(weights, models[1].get_weights(), strict=True)]
    for suffix, from_last in [("", ["**/config", "**/seed_generator"]), (".keras", [])]:
        sources = [tmp_path / f"{name}{suffix}" for name in "ab"]
        midrun.average(sources, tmp_path / "mean.keras", from_last=from_last, overwrite=True)
        assert_same(keras.saving.load_model(tmp_path / "mean.keras").get_weights(), mean)


def test_what_an_export_to_keras_refuses(tmp_path, path):
    (with_lora := small(None)).layers[0].enable_lora(2)
    with_lambda = keras.Sequential([keras.Input((8,)), layers.Lambda(lambda x: x), layers.Dense(2)])
    midrun.save(path, {"model": stepped(small()), "lora": with_lora, "lambda": with_lambda, "old": small(None)})
    fields = read_manifest(path)
    del fields["tree"]["items"]["old"]["notes"]
    write_manifest(path, fields)
    for name, options, message in [
        ("a.keras", {}, "holds 3 Keras models"),
        ("a.keras", {"select": "old"}, "an earlier midrun saved it.*call its save"),
        ("a.keras", {"select": "lora"}, "computes what it saves for layers/dense"),
        ("a.keras", {"select": "lambda"}, "needs the model's config"),
        ("a.keras", {"select": "model/weights/dense"}, "lacks 6 of the Keras model's variables"),
        ("a.keras", {"select": "model", "dtype": "float8_e5m2"}, "has the dtype float8_e5m2"),
        ("a.h5", {}, "does not write .h5 files.*.weights.h5"),
        ("a", {"to": "keras"}, "names end in .keras or .weights.h5"),
    ]:
        with pytest.raises((midrun.UnsupportedState, ValueError), match=message):
            midrun.convert(path, tmp_path / name, **options)
    assert os.listdir(tmp_path) == [path.name]
    midrun.convert(path, tmp_path / "a.weights.h5", select="lambda")
    (fresh := keras.Sequential([keras.Input((8,)), layers.Dense(2)])).load_weights(tmp_path / "a.weights.h5")
    assert_same(output(fresh), output(with_lambda))


def test_what_load_model_refuses_in_a_keras_file(tmp_path):
    stepped(small()).save(file := tmp_path / "a.keras")
    before = values(other := small(width=12))
    with pytest.raises(midrun.StateMismatch, match="layers/dense/vars/0 +saved float32.8, 16"):
        midrun.keras.load_model(file, model=other)
    assert_same(values(other), before)
    other.save_weights(tmp_path / "a.weights.h5")
    with pytest.raises(midrun.StateMismatch, match="has weights and no config"):
        midrun.keras.load_model(tmp_path / "a.weights.h5")
    other.layers[0].enable_lora(2)
    with pytest.raises(midrun.UnsupportedState, match="only Keras can read its file"):
        midrun.keras.load_model(tmp_path / "a.weights.h5", model=other)
    flip(file, file.stat().st_size // 2)
    with pytest.raises(midrun.CorruptCheckpoint):
        midrun.keras.load_model(file)


def test_no_code_is_run_from_a_keras_file(tmp_path, monkeypatch):
    model = keras.Sequential([keras.Input((8,)), layers.Lambda(lambda x: x * 2), layers.Dense(2)])
    with warnings.catch_warnings(action="ignore"):
        model.save(file := tmp_path / "a.keras")
    with pytest.raises(midrun.StateMismatch, match="runs no code from a file"):
        midrun.keras.load_model(file)
    assert midrun.keras.load_model(file, model=model) is model
    (tmp_path / "named_by_the_file.py").write_text("class Dense: ...")
    monkeypatch.syspath_prepend(tmp_path)
    config = {"module": "named_by_the_file", "class_name": "Dense", "config": {}, "registered_name": "Other"}
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(tmp_path / "b.keras", "w") as new:
        for name in old.namelist():
            new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
    with pytest.raises(TypeError, match="Could not locate"):
        midrun.keras.load_model(tmp_path / "b.keras")
    assert "named_by_the_file" not in sys.modules


def test_a_step_count_from_tensorflow(tmp_path):
    import h5py

    stepped(small()).save_weights(file := tmp_path / "a.weights.h5")
    with h5py.File(file, "r+") as opened:
        del opened["optimizer/vars/0"]
        opened["optimizer/vars/0"] = np.int64(77)
    assert int(midrun.keras.load_model(file, model=small(), optimizer=True).optimizer.iterations.numpy()) == 77


def test_asking_keras_for_its_layout_draws_no_random_numbers(path):
    class Noisy(layers.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator(1)

        @property
        def noise(self):
            return keras.random.normal((1,), seed=self.seeds), np.random.rand()

        def call(self, x):
            return x

    model = keras.Sequential([keras.Input((8,)), Noisy()])
    before = values(model), np.random.get_state()
    midrun.save(path, model)
    assert_same((values(model), np.random.get_state()), before)


@on_torch
def test_a_wrapped_torch_module_in_a_keras_file(tmp_path, path):
    import torch

    def make():
        inner = torch.nn.Sequential(torch.nn.Linear(8, 3), torch.nn.BatchNorm1d(3))
        return keras.Sequential([keras.Input((8,)), layers.TorchModuleWrapper(inner, output_shape=(None, 3))])

    (model := make())(X, training=True)
    midrun.save(path, model)
    midrun.convert(path, file := tmp_path / "a.weights.h5")
    (filled := make()).load_weights(file)
    for loaded in (filled, midrun.keras.load_model(file, model=make())):
        assert_same(loaded.layers[0].module.state_dict(), model.layers[0].module.state_dict())
