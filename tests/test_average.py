"""The mean of checkpoints."""

import copy
import tracemalloc
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import assert_same, cli, data_bytes, make_run

import midrun


def saved(folder, *states):
    for number, state in enumerate(states):
        midrun.save(folder / str(number), state)
    return [folder / str(number) for number in range(len(states))]


def mean(folder, *states, **options):
    midrun.average(saved(folder, *states), folder / "mean", **options)
    return midrun.load(folder / "mean")


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("weights", [None, [1, 0, 2, 5, 3]])
def test_the_result_is_the_exact_mean_rounded(tmp_path, dtype, weights):
    arrays = np.random.default_rng(0).uniform(1000, 60_000, (5, 200)).astype(dtype)
    shares = weights or [1] * 5
    exact = [sum(Fraction(float(x)) * w for x, w in zip(xs, shares, strict=True)) / sum(shares) for xs in arrays.T]
    assert_same(mean(tmp_path, *arrays, weights=weights), np.array(list(map(float, exact))).astype(dtype))


def test_equal_sources_give_their_own_bits(tmp_path):
    state = {
        "w": np.random.default_rng(0).normal(size=(3, 900_000)).astype("f4"),
        "odd": np.array([-0.0, -np.inf, np.nan, np.finfo("f4").max], "f4"),
        "rest": [np.complex64(1 + 2j), np.arange(3), np.ones(0), "text", 0.1, {}, None],
    }
    assert_same(mean(tmp_path, state, state, state), state)


def test_a_model_from_three_formats_equals_torchs_own_average(tmp_path):
    models = [torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)) for _ in range(3)]
    averaged = torch.optim.swa_utils.AveragedModel(copy.deepcopy(models[0]).double(), use_buffers=True)
    for count, model in enumerate(models, 1):
        [model(torch.randn(5, 3)) for _ in range(count)]
        averaged.update_parameters(copy.deepcopy(model).double())
    midrun.save(tmp_path / "a", models[0])
    torch.save(models[1].state_dict(), tmp_path / "b.pt")
    save_file(models[2].state_dict(), tmp_path / "c.safetensors")
    sources = [tmp_path / name for name in ("a", "b.pt", "c.safetensors")]
    with pytest.raises(
        midrun.StateMismatch, match=r"1.num_batches_tracked +int64\[\], with other values[\s\S]*from_last="
    ):
        midrun.average(sources, tmp_path / "mean.pt")
    midrun.average(sources, tmp_path / "mean.pt", from_last="*.num_batches_tracked")
    expected = averaged.module.float().state_dict() | {"1.num_batches_tracked": torch.tensor(3)}
    assert_same(dict(sorted(torch.load(tmp_path / "mean.pt").items())), dict(sorted(expected.items())))


def test_steps_of_a_run_from_python_and_the_command_line(place, tmp_path):
    make_run(place, [1, 2, 6])
    steps = list(midrun.follow(place, timeout=0))
    steps[-1].add_metrics({"loss": 1})
    midrun.average(steps, f"{place}-mean", select="w")
    result = midrun.open(f"{place}-mean")
    assert (list(result), result["w"][0], result.step, result.metrics) == (["w"], 3, None, {})
    paths = [each.path for each in steps]
    assert "--from-last" in cli("average", *paths, tmp_path / "out", status=2)
    cli("average", *paths, tmp_path / "out", "--from-last", "n", "--weight", 3, "--weight", 1, "--weight", 0)
    assert_same(midrun.load(tmp_path / "out"), {"w": np.full(1000, 1.25, "f4"), "n": 6})


def test_arrays_stay_tied_only_if_they_are_in_every_source(tmp_path):
    x, y = np.ones(100), np.full(100, 3.0)
    result = mean(tmp_path, {"a": x, "b": x, "c": x}, {"a": y, "b": y, "c": x})
    assert [result[key][0] for key in "abc"] == [2, 2, 1] and data_bytes(tmp_path / "mean") == 1600


def test_one_error_lists_every_mismatch_and_nothing_is_written(tmp_path):
    first = {"shape": np.ones(2), "dtype": np.ones(2), "gone": np.ones(2), "lr": 0.1, "flags": np.array([True])}
    second = {"shape": np.ones(3), "dtype": np.ones(2, "f4"), "new": 1, "lr": 0.2, "flags": np.array([False])}
    with pytest.raises(midrun.StateMismatch, match="6 of 6 leaves") as raised:
        mean(tmp_path, first, second)
    assert {line.split()[0] for line in str(raised.value).splitlines()[1:7]} == {*first, *second}
    assert not (tmp_path / "mean").exists()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_source_that_has_diverged_is_named(tmp_path, bad):
    with pytest.raises(midrun.CheckpointError, match=f"w has NaN or infinity in {tmp_path / '1'} "):
        mean(tmp_path, *({"w": np.array([1, x])} for x in (1.0, bad, 1.0)))
    assert not (tmp_path / "mean").exists()


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, np.nan], "12", 2, ["a", "b"]])
def test_bad_weights(tmp_path, weights):
    with pytest.raises(ValueError, match="one number for each of the 2 sources"):
        mean(tmp_path, 1, 1, weights=weights)


def test_bad_sources(tmp_path):
    with pytest.raises(TypeError, match="a list of checkpoints"):
        midrun.average(str(tmp_path), tmp_path / "mean")
    with pytest.raises(ValueError, match="empty"):
        midrun.average(tmp_path.glob("step-*"), tmp_path / "mean")
    with pytest.raises(midrun.StateMismatch, match="'m' matches nothing"):
        mean(tmp_path, {"n": 1}, {"n": 2}, from_last="m")


def test_memory_does_not_grow_with_the_arrays(tmp_path):
    def peak(size):
        sources = saved(tmp_path / str(size), *[{"w": np.zeros(size, "f4")}] * 2)
        tracemalloc.start()
        try:
            midrun.average(sources, tmp_path / f"{size}-mean")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(24 << 20) < 1.2 * peak(6 << 20)


def test_a_forgotten_destination_replaces_no_step(path):
    make_run(path, [1, 2, 3])
    said = cli("average", *sorted(path.glob("step-*")), "--select", "w", "--overwrite", status=2)
    assert "Has it been left out?" in said and midrun.load(path)["n"] == 3


def test_from_last_does_not_drop_what_the_last_lacks(tmp_path):
    with pytest.raises(midrun.StateMismatch, match="n/b .* missing"):
        mean(tmp_path, {"n": {"a": 1, "b": 1}}, {"n": {"a": 2}}, from_last="n")
