"""`select`, `rename` and `derive`."""

import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import assert_same, damage, through
from torch import nn

import midrun

W = np.arange(24, dtype="float32").reshape(4, 6)


def test_select_reads_only_those_leaves(path):
    midrun.save(path, {"a": {"x": W, "y": W + 1}, "b": [W + 2, W + 3], "n": 1})
    damage(path, "a/y")
    assert_same(midrun.load(path, select=["a/x", "b/1", "n"]), {"a": {"x": W}, "b": {"1": W + 3}, "n": 1})
    target = {"a": {"x": jnp.zeros((4, 6)), "y": 7, "new": 8}}
    assert_same(midrun.load(path, target, select="*/x"), {"a": {"x": jnp.array(W), "y": 7, "new": 8}})
    with pytest.raises(midrun.StateMismatch, match="a/new +not in the checkpoint"):
        midrun.load(path, {"a": {"x": W, "y": W, "new": 8}}, select="a")


@pytest.mark.parametrize(
    ("rename", "expected"),
    [
        ({"a": "c/d"}, {"c": {"d": {"h.0.w": 1, "h.1.w": 2}}, "b": (W, 3)}),
        ({"a/h.*.w": "layers/#*", "b": None}, {"layers": {0: 1, 1: 2}}),
        ({"a/h.{n}.{part}": "{part}/{n}", "b": "t"}, {"w": {"0": 1, "1": 2}, "t": (W, 3)}),
        ({"a/h.*.w": "*/value", "b": None}, {"0": {"value": 1}, "1": {"value": 2}}),
        ({"**/0": "**", "a": None, "b/1": None}, {"b": W}),
        ({"a/*.{rest}": "{rest}", "b": None}, {"0.w": 1, "1.w": 2}),
        ({"a": "", "b/1": None}, {"h.0.w": 1, "h.1.w": 2, "b": (W,)}),
        ({"a/h.0.w": "first", "**": None}, {"first": 1}),
        (lambda name: name.upper() if name < "b" else None, {"A": {"H.0.W": 1, "H.1.W": 2}}),
    ],
)
def test_rename(path, rename, expected):
    assert_same(through(path, {"a": {"h.0.w": 1, "h.1.w": 2}, "b": (W, 3)}, rename=rename), expected)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("m/h.{i}.w", ["m/h.0.w", "m/h.11.w"]),
        ("m/h.*.w", ["m/h.0.w", "m/h.11.w"]),
        ("m/h.{i}{i}.w", ["m/h.11.w"]),
        ("**/w", ["w", "m/deep/w"]),
        ("*/deep", ["m/deep/w"]),
        ("**.b", ["m/h.0.b"]),
    ],
)
def test_a_pattern_names_the_same_leaves_in_every_keyword(path, pattern, expected):
    midrun.save(path, {"w": W, "m": {"h.0.w": W, "h.0.b": W, "h.11.w": W, "deep": {"w": W}}})
    everything = list(midrun.open(path))

    def kept(**options):
        midrun.convert(path, path.parent / "edited", overwrite=True, **options)
        return list(midrun.open(path.parent / "edited"))

    assert kept(select=pattern) == expected
    assert kept(rename={pattern: None}) == [name for name in everything if name not in expected]
    with pytest.raises(midrun.StateMismatch) as error:
        midrun.load(path, {"w": None, "m": {"other": W}}, allow_unused=pattern)
    unused = [name for name in everything[1:] if f"  {name} " in str(error.value)]
    assert unused == [name for name in everything[1:] if name not in expected]


def test_module_names_take_the_same_patterns():
    model = nn.ModuleDict({"h": nn.ModuleList(nn.Sequential(nn.Linear(1, 1), nn.ReLU()) for _ in range(2))})
    for pattern, expected in [("h.{i}.{i}", ["h.0.0", "h.1.1"]), ("h.*", ["h.0", "h.1"]), ("**.1", ["h.0.1", "h.1"])]:
        with midrun.torch.recompute_modules(model, pattern) as handle:
            assert handle.names == expected


def test_an_optimizer_follows_its_parameters_through_resume(tmp_path):
    def make(entry, name):
        model = nn.ModuleDict({name: nn.Linear(2, 2), "head": nn.Linear(2, 2)})
        return {entry: model, "opt": torch.optim.Adam(model.parameters())}

    old, new = make("model", "old"), make("net", "new")
    sum(parameter.square().sum() for parameter in old["model"].parameters()).backward()
    old["opt"].step()
    with midrun.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, old)
    midrun.Checkpointer(tmp_path).resume(new, rename={"model/old.*": "net/new.*", "model": "net"})
    assert_same(new["opt"].state_dict(), old["opt"].state_dict())
    assert_same([p.grad for p in new["net"].parameters()], [p.grad for p in old["model"].parameters()])


@pytest.mark.parametrize("convert", [np.array, torch.tensor, jnp.array])
def test_derive(path, convert):
    layers = {f"h.{n}.{part}": W + n for n in (10, 2, 1) for part in ("w", "b")}
    midrun.save(path, {"qkv": W, "q": W, "k": W + 1, "embedding": W, **layers})
    derive = {
        "kernel": (np.transpose, "q"),
        "v": (lambda qkv: qkv[:, 4:], "qkv"),
        "qk": (lambda q, k: np.concatenate([q, k]), "q", "k"),
        "stacked/{part}": (np.stack, "h.*.{part}"),
        "embedding": (lambda rows: np.concatenate([rows, rows.mean(0, keepdims=True)]), "embedding"),
    }
    stacked = np.stack([W + 1, W + 2, W + 10])
    expected = {"kernel": W.T, "v": W[:, 4:], "qk": np.concatenate([W, W + 1]), "stacked": {"b": stacked, "w": stacked}}
    expected["embedding"] = np.concatenate([W, W.mean(0, keepdims=True)])
    assert_same(midrun.load(path, derive=derive), expected)

    def mapped(change, tree):
        return {key: mapped(change, value) if type(value) is dict else change(value) for key, value in tree.items()}

    assert_same(midrun.load(path, mapped(lambda a: convert(a * 0), expected), derive=derive), mapped(convert, expected))


def test_derive_is_checked_before_anything_changes_and_holds_one_leaf_at_a_time(path):
    def double(array):
        assert not any(earlier() is not None for earlier in seen)
        seen.append(weakref.ref(array))
        return array * 2

    midrun.save(path, {"a": W, "b": W + 1, "c": W + 2})
    seen, target = [], {"a": W * 0, "b": W * 0, "c": W.T * 0}
    with pytest.raises(midrun.StateMismatch, match=r"c +saved float32\[4, 6\], target float32\[6, 4\]"):
        midrun.load(path, target, derive={"*": (double, "*")})
    assert not target["a"].any()
    assert_same(midrun.load(path, derive={"*": (double, "*")})["c"], W * 2 + 4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"select": ["a", "bais"]}, midrun.StateMismatch, "'bais' matches nothing.*closest names are bias"),
        ({"select": []}, ValueError, "empty"),
        ({"rename": {"c": "d"}}, midrun.StateMismatch, "In rename, 'c' matches nothing"),
        ({"rename": {"a": "bias"}}, midrun.StateMismatch, "both be named 'bias'"),
        ({"rename": {"a": "bias/x"}}, midrun.StateMismatch, "both a leaf and the parent"),
        ({"rename": {"a": "*"}}, ValueError, "does not fill"),
        ({"rename": {"*": "x/*", "a": "b"}}, midrun.StateMismatch, "'a' matches nothing"),
        ({"rename": {"a": ""}}, midrun.StateMismatch, "no name"),
        ({"rename": ["a"]}, TypeError, "rename is a function"),
        ({"rename": len}, TypeError, "Return a name"),
        ({"derive": {"c": (np.abs, "d")}}, midrun.StateMismatch, "'d' matches nothing"),
        ({"derive": {"bias": (np.abs, "a")}}, midrun.StateMismatch, "both be named"),
        ({"derive": {"c": np.abs}}, TypeError, "a function and its sources"),
        ({"derive": {"c": (lambda a: a[9], "a")}}, midrun.StateMismatch, "(?s)IndexError.*on zeros"),
        ({"derive": {"c": (lambda a: a[a < 5], "a")}}, midrun.StateMismatch, "depends on the values"),
        ({"derive": {"c": (lambda a: a[a > 0], "a")}}, midrun.StateMismatch, "depends on the values"),
    ],
)
def test_mistakes(path, options, error, message):
    with pytest.raises(error, match=message):
        through(path, {"a": W, "bias": W}, **options)


def test_surgery_excuses_nothing_that_was_not_asked_for(path):
    midrun.save(path, {"state_dict": {"w": W[:, :4], "old": W}, "epoch": 1})
    with pytest.raises(midrun.StateMismatch, match="new +not in the checkpoint"):
        midrun.load(
            path, {"w": W[:, :4] * 0, "old": W * 0, "new": W * 0}, select="state_dict", rename={"state_dict": ""}
        )
    assert midrun.load(path, {"w": W[:, :4] * 0, "old": 5}, select="*/w", rename={"state_dict": ""})["old"] == 5
    with pytest.raises(midrun.StateMismatch, match="state_dict/w +not in the target"):
        midrun.load(path, {"model": {"w": W}}, select="state_dict")
    with pytest.raises(midrun.StateMismatch, match="state_dict/w +not in the target"):
        derive = {"state_dict/w": (np.transpose, "state_dict/w")}
        midrun.load(path, {"model": {"w": W[:, :4] * 0, "old": W * 0}}, rename={"state_dict": "model"}, derive=derive)
