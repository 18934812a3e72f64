"""What must fit between a checkpoint and its target, and what happens when it does not."""

import copy
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same, damage, data_bytes, through

import midrun


def test_one_error_lists_every_mismatch_and_nothing_changes(path):
    saved = {"m": {"head": np.ones((5, 2)), "norm.weight": np.ones(2), "half": np.ones(2), "ok": np.ones(2)}, "n": 1}
    target = {
        "m": {"head": np.zeros((6, 2)), "norm_f.weight": np.zeros(2), "half": np.zeros(2, "f2"), "ok": np.zeros(2)},
        "n": "zero",
    }
    before = copy.deepcopy(target)
    with pytest.raises(midrun.StateMismatch) as caught:
        through(path, saved, target)
    assert str(caught.value).splitlines() == [
        f"{path} does not fit the given state (5 of 6 leaves); nothing was changed.",
        "  m/head            saved float64[5, 2], target float64[6, 2]",
        "  m/norm_f.weight   not in the checkpoint; closest saved name: m/norm.weight",
        "  m/half            saved float64[2], target float16[2]",
        "  m/norm.weight     not in the target",
        "  n                 saved 1, target 'zero'",
        "If they only have other names, pass rename=.",
        "Build the target as it was built when it was saved.",
        "Pass allow_missing= to keep a leaf of the target as it is.",
        "Pass cast=True to convert dtypes.",
        "Pass allow_unused= to leave a saved leaf out.",
    ]
    assert_same(target, before)


@pytest.mark.parametrize(
    ("saved", "target"),
    [
        (np.ones(2), 0),
        (None, np.zeros(2)),
        (np.ones(2), {"a": np.zeros(2)}),
        ({"a": np.ones(2)}, np.zeros(2)),
        ([np.ones(2)], [0]),
        ([np.ones(2)], [np.zeros(2), np.zeros(2)]),
        ({"a": 1, "b": 1}, {"a": 0}),
        ([1], 0),
        (0.1, np.float32(0)),
        (300, np.uint8(0)),
    ],
)
def test_kinds_that_do_not_fit(path, saved, target):
    with pytest.raises(midrun.StateMismatch, match="nothing was changed"):
        through(path, {"x": saved}, {"x": target})


def test_numbers_and_0d_arrays_meet(path):
    saved = {"step": np.int32(7), "count": 3, "mean": np.float32(0.1)}
    restored = through(path, saved, {"step": 0, "count": np.zeros((), np.int8), "mean": 0.0})
    # The float keeps its width, since a Python float would compute in double precision from here on.
    assert_same(restored, {"step": 7, "count": np.array(3, np.int8), "mean": np.float32(0.1)})


def test_load_takes_only_the_entries_asked_for_and_resume_wants_all(path):
    with midrun.Checkpointer(path) as ckpt:
        ckpt.save(1, {"model": {"w": np.ones(2)}, "opt": {"m": np.ones(2)}})
    assert_same(midrun.load(path, {"model": {"w": np.zeros(2)}}), {"model": {"w": np.ones(2)}})
    with pytest.raises(midrun.StateMismatch, match="opt/m +not in the target"):
        midrun.Checkpointer(path).resume({"model": {"w": np.zeros(2)}})
    assert midrun.Checkpointer(path).resume({"model": {"w": np.zeros(2)}}, allow_unused="opt")[1] == 1
    with pytest.raises(midrun.StateMismatch, match="closest saved name: model/w"):
        midrun.load(path, {"modl": {"w": np.zeros(2)}})


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        ("m/new/*", True),
        ("m/**", True),
        ("**/b", True),
        ("m/new", True),
        (["x", "*/*/b"], True),
        ("*/b", False),
        ("m/ne", False),
    ],
)
def test_patterns(path, pattern, allowed):
    small, large = {"m": {"w": np.ones(1)}}, {"m": {"w": np.zeros(1), "new": {"b": np.full(1, 5.0)}}}
    if allowed:
        assert_same(through(path, large, copy.deepcopy(small), allow_unused=pattern), {"m": {"w": np.zeros(1)}})
        expected = {"m": {"w": np.ones(1), "new": {"b": np.full(1, 5.0)}}}
        assert_same(through(path, small, large, allow_missing=pattern), expected)
    else:
        with pytest.raises(midrun.StateMismatch):
            through(path, small, large, allow_missing=pattern)
        with pytest.raises(midrun.StateMismatch):
            through(path, large, small, allow_unused=pattern)


def test_a_shape_mismatch_is_never_skipped(path):
    with pytest.raises(midrun.StateMismatch, match=r"saved float64\[2\], target float64\[3\]"):
        through(path, {"w": np.ones(2)}, {"w": np.zeros(3)}, allow_missing="**", allow_unused="**", cast=True)


def test_cast_rounds_but_does_not_wrap(path):
    assert_same(through(path, np.array([0.1]), np.zeros(1, "f2"), cast=True), np.array([0.1], "f2"))
    assert_same(through(path, np.array([-128, 127]), np.zeros(2, "i1"), cast=True), np.array([-128, 127], "i1"))
    for bad in (np.array([1, 128]), np.array([1, np.nan]), np.array([1j, 0])):
        target = np.zeros(2, "i1")
        with pytest.raises(midrun.StateMismatch):
            through(path, bad, target, cast=True)
        assert not target.any()


def test_ties_are_stored_once_and_aliasing_follows_the_target(path):
    array = np.arange(100.0)
    restored = through(path, {"a": array, "b": array[:]}, {"a": np.zeros(100), "b": np.zeros(100)})
    assert data_bytes(path) == array.nbytes
    assert_same(restored, {"a": array, "b": array})
    assert not np.shares_memory(*restored.values())
    tied = np.zeros(100)
    through(path, {"a": array, "b": array.copy()}, {"a": tied, "b": tied})
    assert_same(tied, array)


def test_a_tied_target_with_unequal_values_is_a_mismatch(path):
    tied, other = np.zeros(2), np.zeros(2)
    with pytest.raises(midrun.StateMismatch, match="b +is the same object or memory as a"):
        through(
            path, {"first": np.ones(2), "a": np.ones(2), "b": np.arange(2.0)}, {"first": other, "a": tied, "b": tied}
        )
    assert not tied.any() and not other.any()


class Fussy:
    loads = 0

    def state_dict(self):
        return {"n": 1}

    def load_state_dict(self, state):
        self.loads += 1
        raise RuntimeError("not today")


def test_a_failing_hook_says_that_the_target_is_partly_restored(path):
    with pytest.raises(midrun.CheckpointError, match=r"(?s)Restoring hook .*not today.*partly restored") as caught:
        through(path, {"w": np.ones(2), "hook": Fussy()}, {"w": np.zeros(2), "hook": Fussy()})
    assert isinstance(caught.value.__cause__, RuntimeError)


def test_damage_says_so_too_and_runs_no_hook(path):
    midrun.save(path, {"hook": Fussy(), "n": 1, "w": np.ones(2)})
    damage(path, "w")
    target = {"hook": Fussy(), "n": 0, "w": np.zeros(2)}
    with pytest.raises(midrun.CorruptCheckpoint, match="partly restored"):
        midrun.load(path, target)
    assert (target["hook"].loads, target["n"]) == (0, 0)


@pytest.mark.parametrize(("saved", "target"), [(Path("x"), ""), (torch.float32, "")])
def test_an_object_never_comes_back_as_its_raw_value(path, saved, target):
    with pytest.raises(midrun.StateMismatch, match="target ''"):
        through(path, {"a": saved}, {"a": target})


def test_a_count_that_became_a_tensor_stays_one(path):
    assert_same(through(path, {"tokens": torch.tensor(7)}, {"tokens": 0}), {"tokens": torch.tensor(7)})


def test_an_ordered_dict_gets_its_order_back(path):
    assert list(through(path, OrderedDict(b=1, a=2), OrderedDict(a=0, b=0))) == ["b", "a"]


def test_containers_within_a_plain_list_are_filled_in_place(path):
    inner, twice = {"lr": 0.0}, [0]
    restored = through(path, {"groups": [{"lr": 0.5}, [1], [2]]}, {"groups": [inner, twice, twice]})
    assert inner == {"lr": 0.5} and restored == {"groups": [{"lr": 0.5}, [1], [2]]}


def test_a_dataclass_keeps_what_it_set_on_itself(path):
    @dataclass
    class Average:
        start: float

        def __post_init__(self):
            self.shadow = np.full(2, self.start)

    assert through(path, Average(3.0), Average(0.0)).shadow.tolist() == [3, 3]


def test_an_owner_gets_tensors_of_the_kind_that_it_shows(path):
    class Holder:
        def __init__(self):
            self.w = torch.nn.Parameter(torch.rand(3, 2).T)

        def state_dict(self):
            return {"w": self.w}

        def load_state_dict(self, state):
            self.w = state["w"]

    saved = Holder()
    restored = through(path, saved, Holder())
    assert_same(restored.w, saved.w)
    assert restored.w.requires_grad and restored.w.stride() == saved.w.stride()


def test_an_optimizers_state_dict_is_no_stand_in_for_it(path):
    opt = torch.optim.Adam([torch.zeros(1)])
    with pytest.warns(UserWarning, match="Put the optimizer itself"):
        midrun.Checkpointer(path).resume({"opt": opt.state_dict()})
    with pytest.raises(midrun.StateMismatch, match=r"saved from optimizer.state_dict\(\)"):
        through(path, {"opt": opt.state_dict()}, {"opt": opt})


def test_what_grew_during_training_can_be_left_out(path):
    midrun.save(path, {"ema": {"w": np.ones(2)}, "log": {1: 0.5}})
    assert midrun.load(path, {"ema": None, "log": {}}, allow_unused=["ema", "log"]) == {"ema": None, "log": {}}
