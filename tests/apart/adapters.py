"""Every adapter against one set of properties. A new adapter needs one more entry in `SAMPLES`."""

import array
import random
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from support import assert_same

import midrun
from midrun._state import adapters


class Sample(NamedTuple):
    make: Callable  # an object of the library's, given a seed for its values and a size
    read: Callable  # a copy of its values, as plain values and NumPy arrays
    has_size: bool = True  # whether one of another size does not fit
    is_array: bool = False  # of float32, and `read` gives a NumPy array


def values(seed, size):
    return np.random.default_rng(seed).random((size, 2), np.float32)


def keras_layer(seed, size):
    import keras

    layer = keras.layers.Dense(2, use_bias=False)
    layer.build((1, size))
    layer.set_weights([values(seed, size)])
    return layer


def torch_module(seed, size):
    import torch

    return torch.nn.Embedding.from_pretrained(torch.from_numpy(values(seed, size)), freeze=False)


def torch_training(seed, size):
    import torch

    optimizer = torch.optim.SGD((model := torch_module(seed, size)).parameters(), 0.1, momentum=0.9)
    model.weight.square().sum().backward()
    optimizer.step(), optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def prepared(seed, size):
    from accelerate import Accelerator

    state, accelerator = torch_training(seed, size), Accelerator(cpu=True)
    accelerator.step = seed
    return dict(zip(state, accelerator.prepare(*state.values()), strict=True)) | {"accelerator": accelerator}


def set_up(seed, size):
    from lightning import Fabric

    state = torch_training(seed, size)
    return dict(zip(state, Fabric(accelerator="cpu").setup(*state.values()), strict=True))


def nnx_module(seed, size):
    from flax import nnx

    return nnx.Linear(size, 2, rngs=nnx.Rngs(seed))


def config(seed, size):
    from omegaconf import OmegaConf

    return OmegaConf.create({"seed": seed, "again": "${seed}"})


def grain_iterator(seed, size):
    import grain

    iterator = iter(grain.MapDataset.range(10 * size).to_iter_dataset())
    for _ in range(seed):
        next(iterator)
    return iterator


def jax_array(seed, size):
    import jax

    return jax.numpy.array(values(seed, size))


def torchax_tensor(seed, size):
    import torchax.interop

    return torchax.interop.torch_view(jax_array(seed, size))


SAMPLES = {
    "python": Sample(lambda seed, size: random.Random(seed), lambda rng: rng.getstate(), has_size=False),
    "python array": Sample(lambda *given: array.array("f", values(*given).flat), np.array, is_array=True),
    "torch tensor": Sample(lambda *given: torch_module(*given).weight.data, lambda x: x.numpy().copy(), is_array=True),
    "keras": Sample(keras_layer, lambda layer: layer.get_weights()),
    "torch": Sample(torch_module, lambda module: module.weight.detach().numpy().copy()),
    "torch_layout": Sample(
        torch_training, lambda state: state["optimizer"].state[state["model"].weight]["momentum_buffer"].numpy().copy()
    ),
    "accelerate": Sample(prepared, lambda state: [state["accelerator"].step, SAMPLES["torch_layout"].read(state)]),
    "fabric": Sample(set_up, lambda state: SAMPLES["torch_layout"].read(state)),
    "nnx": Sample(nnx_module, lambda module: np.array(module.kernel[...])),
    "omegaconf": Sample(config, lambda config: (config.seed, config.again), has_size=False),
    "grain": Sample(grain_iterator, lambda iterator: iterator.get_state()),
    "jax": Sample(jax_array, np.array, is_array=True),
    "torchax": Sample(torchax_tensor, lambda tensor: np.array(tensor.jax()), is_array=True),
}
each_sample = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)


def test_every_adapter_has_a_sample():
    assert {name.split()[0] for name in SAMPLES} == adapters.ADAPTERS.keys()


def test_no_library_is_imported_for_its_adapter(path):
    code = "import sys, midrun; midrun.save(sys.argv[1], [1]); midrun.load(sys.argv[1], [0]); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True).stdout
    assert "midrun" in imported.split()
    assert not {"grain", *filter(None, adapters.ADAPTERS.values())} & set(imported.split())


@each_sample
def test_a_load_gives_the_saved_values_in_the_targets_type(sample, path):
    saved, target = sample.make(1, 3), sample.make(2, 3)
    expected = sample.read(saved)
    with pytest.raises(AssertionError):
        assert_same(sample.read(target), expected)
    midrun.save(path, {"x": saved})
    restored = midrun.load(path, {"x": target})["x"]
    assert type(restored) is type(target)
    assert_same(sample.read(restored), expected)
    assert_same(sample.read(saved), expected)


@each_sample
def test_a_run_resumes_without_a_warning(sample, path):
    with midrun.Checkpointer(path) as ckpt:
        state, _ = ckpt.resume({"x": sample.make(2, 3)})
        midrun.save(path.parent / "trained", sample.make(1, 3))
        ckpt.save(1, {"x": midrun.load(path.parent / "trained", state["x"])})
    with midrun.Checkpointer(path) as ckpt:
        state, step = ckpt.resume({"x": sample.make(2, 3)})
        assert not ckpt.save(step, state, force=True)  # since nothing differs from what is stored
    assert_same(sample.read(state["x"]), sample.read(sample.make(1, 3)))


@each_sample
def test_names_follow_from_the_structure_and_read_without_the_library(sample, tmp_path):
    for seed in (1, 2):
        midrun.save(tmp_path / str(seed), {"x": sample.make(seed, 3)})
    assert list(midrun.open(tmp_path / "1")) == list(midrun.open(tmp_path / "2"))
    midrun.save(tmp_path / "again", midrun.load(tmp_path / "1"))
    for name, leaf in midrun.open(tmp_path / "1").items():
        if hasattr(leaf, "shape"):
            assert type(leaf[...]) is np.ndarray
            assert_same(midrun.open(tmp_path / "again")[name][...], leaf[...])


@pytest.mark.parametrize("name", [name for name, sample in SAMPLES.items() if sample.has_size])
def test_a_target_of_another_size_is_refused_and_unchanged(name, path):
    sample = SAMPLES[name]
    midrun.save(path, {"x": sample.make(1, 3)})
    before = sample.read(target := sample.make(2, 4))
    with pytest.raises(midrun.StateMismatch, match="nothing was changed"):
        midrun.load(path, {"x": target})
    assert_same(sample.read(target), before)


each_array = pytest.mark.parametrize("name", [name for name, sample in SAMPLES.items() if sample.is_array])


@each_sample
def test_two_in_one_state_stay_apart(sample, path):
    midrun.save(path, [sample.make(1, 3), sample.make(2, 3)])
    restored = midrun.load(path, [sample.make(3, 3), sample.make(4, 3)])
    assert_same(list(map(sample.read, restored)), [sample.read(sample.make(seed, 3)) for seed in (1, 2)])


@each_array
def test_an_array_is_made_where_the_target_has_none(name, path):
    sample = SAMPLES[name]
    midrun.save(path, {"none": (x := sample.make(1, 3)), "grown": [x, x]})
    restored = midrun.load(path, {"none": None, "grown": []})
    for each in [restored["none"], *restored["grown"]]:
        assert type(each) is type(x)
        assert_same(sample.read(each), sample.read(x))


@each_array
def test_an_array_that_training_resizes_resumes(name, path):
    sample = SAMPLES[name]
    for step in (0, 1):
        with midrun.Checkpointer(path) as ckpt:
            state, _ = ckpt.resume({"x": sample.make(2, 3), "list": [sample.make(2, 3)]})
            state = state if step else {"x": sample.make(1, 5), "list": [sample.make(1, 5)] * 2}
            ckpt.save(step + 1, state)
    for each in [state["x"], *state["list"]]:
        assert_same(sample.read(each), sample.read(sample.make(1, 5)))


@each_array
def test_an_array_takes_a_cast(name, path):
    sample = SAMPLES[name]
    expected = sample.read(sample.make(1, 3))
    midrun.save(path, expected.astype(np.float64))
    assert_same(sample.read(midrun.load(path, sample.make(2, 3), cast=True)), expected)
