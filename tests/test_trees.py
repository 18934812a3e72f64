"""Containers, plain values, NumPy, generators and the user's own types."""

import copy
import dataclasses
import enum
import random
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from safetensors import safe_open
from support import assert_same, data_bytes, packs, through

import midrun

text = st.text(st.sampled_from("ab/%#@.*0 é\ud800"), max_size=4) | st.just("__metadata__")
hashable = st.none() | st.booleans() | st.integers() | text | st.binary(max_size=4) | st.floats(allow_nan=False)
keys = hashable | st.tuples(hashable, hashable) | st.frozensets(st.integers(), max_size=2)
dtypes = npst.scalar_dtypes() | npst.byte_string_dtypes() | npst.unicode_string_dtypes() | npst.array_dtypes()
arrays = npst.arrays(dtypes, npst.array_shapes(min_dims=0, min_side=0, max_side=4))
leaves = st.one_of(
    hashable,
    st.floats(),
    st.complex_numbers(),
    st.integers(-(2**200), 2**200),
    st.sets(hashable, max_size=3),
    st.binary(max_size=4).map(bytearray),
    arrays,
    arrays.map(np.transpose),
    npst.from_dtype(np.dtype("float32")),
)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.lists(inner, max_size=4).map(deque),
        st.dictionaries(keys, inner, max_size=4),
        st.dictionaries(keys, inner, max_size=4).map(OrderedDict),
    ),
    max_leaves=12,
)


def emptied(tree):
    """A target of the same structure with other values."""
    if isinstance(tree, dict):
        return type(tree)((key, emptied(value)) for key, value in tree.items())
    if isinstance(tree, list | tuple | deque):
        return type(tree)(map(emptied, tree))
    return np.zeros_like(tree) if isinstance(tree, np.ndarray) else None if tree is None else type(tree)()


@pytest.mark.exhaustive
@seed(0)
@settings(max_examples=400, deadline=None, database=None)
@given(trees)
def test_any_tree_comes_back(tmp_path_factory, tree):
    path = tmp_path_factory.mktemp("tree")
    assert_same(through(path, tree), tree)
    assert_same(midrun.load(path, emptied(tree)), tree)
    for pack in packs(path):
        with safe_open(pack, "np") as file:
            assert all(file.get_tensor(name) is not None for name in file.keys())  # noqa: SIM118


def test_the_trees_that_other_tools_change(path):
    tree = {
        "a.b": np.ones(2),
        "a": {"b": np.zeros(2)},
        "a/b": np.full(2, 3),
        1: "int",
        "1": "str",
        "tuple": (1, (2, np.arange(2))),
        "empty": np.zeros((0, 3), np.float32),
        "bytes": b"\x00\xff",
        "big": [2**100, -(10**5000)],
        "floats": [float("nan"), -0.0, float("-inf"), 1.0, 1e16],
        "generator": np.random.default_rng(0).bit_generator.state,
        "counter": Counter({3: 2}),
    }
    assert_same(through(path, tree), tree)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4", "uint2"])
def test_small_dtypes(path, name):
    array = np.array([[0, 1], [2, 3]]).astype(getattr(ml_dtypes, name)).T
    assert_same(through(path, array), array)


@pytest.mark.parametrize("dtype", ["float64", "uint8", "U3"])
def test_a_strided_array_larger_than_a_chunk(path, dtype):
    size = 12_000_000 // np.dtype(dtype).itemsize // 21
    array = np.random.default_rng(0).integers(200, size=(7, size, 3)).astype(dtype)[::-1].transpose(2, 0, 1)
    state = {"odd": np.arange(3, dtype=np.uint8), "array": array}
    target = {"odd": np.zeros(3, np.uint8), "array": np.zeros(array.shape, dtype, order="F")}
    assert_same(through(path, state, target), state)


def test_large_bytes_go_in_a_pack(path):
    blob = random.Random(0).randbytes(200_000)
    assert (
        through(path, {"blob": blob}, {"blob": b""}) == midrun.load(path) == dict(midrun.open(path)) == {"blob": blob}
    )
    assert data_bytes(path) == len(blob)


Point = namedtuple("Point", "x y")


@dataclasses.dataclass
class Progress:
    best: float
    weights: np.ndarray


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    count: int


class Phase(enum.Enum):
    WARMUP, DECAY = "warmup", "decay"


def records(n):
    return {
        "point": Point(n, np.full(2, n)),
        "progress": Progress(n / 2, np.full(2, n)),
        "frozen": Frozen(n),
        "args": Namespace(out=Path(f"out/{n}"), phase=list(Phase)[n]),
    }


def test_types_come_from_the_target(path):
    target = records(0)
    progress, frozen = target["progress"], target["frozen"]
    assert through(path, records(1), target) is target
    assert_same(target["point"], Point(1, np.full(2, 1)))
    assert target["progress"] is progress and progress.best == 0.5 and progress.weights.tolist() == [1, 1]
    assert target["frozen"] == Frozen(1) and frozen == Frozen(0)
    assert target["args"] == Namespace(out=Path("out/1"), phase=Phase.DECAY)


def test_records_load_as_dicts_without_a_target(path):
    ones = np.full(2, 1)
    expected = {
        "point": {"x": 1, "y": ones},
        "progress": {"best": 0.5, "weights": ones},
        "frozen": {"count": 1},
        "args": {"out": "out/1", "phase": "decay"},
    }
    assert_same(through(path, records(1)), expected)


def test_live_containers_are_filled_in_place(path):
    array, items, seen = np.zeros(2), [np.zeros(1), 0], {9}
    through(path, {"a": np.ones(2), "l": [np.ones(1), 5], "s": {1}}, {"a": array, "l": items, "s": seen})
    assert (array.tolist(), items[0].tolist(), items[1], seen) == ([1, 1], [1], 5, {1})


def test_a_read_only_array_is_replaced(path):
    target = np.broadcast_to(0.0, 3)
    assert through(path, np.arange(3.0), target).tolist() == [0, 1, 2]
    assert not target.any()


def test_logs_grow_and_shrink(path):
    def logs(n):
        return {
            "losses": [np.float32(i) for i in range(n)],
            "rows": [{"step": i} for i in range(n)],
            "by_name": defaultdict(list, {f"m{i}": [i] for i in range(n)}),
            "recent": deque(range(n), maxlen=5),
            "best": n / 2 if n else None,
        }

    for saved, target in [(3, 0), (0, 3), (2, 4)]:
        restored = through(path, logs(saved), logs(target))
        assert_same(restored, logs(saved))
        assert restored["recent"].maxlen == 5 and restored["by_name"].default_factory is list


def test_one_container_twice_in_the_target_gets_both_values(path):
    shared, history = {"lr": 0.0}, []
    saved = {"a": {"lr": 1.0}, "b": {"lr": 2.0}, "c": {"lr": 1.0}, "train": [1], "val": [2]}
    restored = through(path, saved, {"a": shared, "b": shared, "c": shared, "train": history, "val": history})
    assert restored == saved
    assert restored["a"] is restored["c"] is shared


GENERATORS = {
    "python": (random.Random, lambda g: (g.gauss(0, 1), g.random())),
    "legacy": (np.random.RandomState, lambda g: (g.normal(), g.rand())),
    "pcg": (np.random.default_rng, lambda g: (g.random(dtype="f4"), g.spawn(1)[0].random())),
    "philox": (lambda s: np.random.Generator(np.random.Philox(s)), lambda g: g.random()),
    "bits": (np.random.MT19937, lambda g: g.random_raw()),
}


@pytest.mark.parametrize("kind", GENERATORS)
def test_generators_continue(path, kind):
    make, draw = GENERATORS[kind]
    generator, target = make(1), make(2)
    draw(generator)
    assert through(path, {"g": generator}, {"g": target})["g"] is target
    assert [draw(target) for _ in range(3)] == [draw(generator) for _ in range(3)]


def test_another_bit_generator_is_a_mismatch(path):
    with pytest.raises(midrun.StateMismatch, match="saved 'PCG64', now 'SFC64'"):
        through(path, np.random.default_rng(0), np.random.Generator(np.random.SFC64(0)))


class Tracker:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_an_owner_gets_back_what_it_made_lazily(path):
    saved = {"slots": {0: np.ones(2)}, "buffer": np.ones((4, 2)), "late": np.ones(1), "point": Point(1, 2), "new": 1}
    fresh = Tracker(slots={}, buffer=np.zeros((0, 2)), late=None, point=Point(0, 0))
    assert_same(through(path, Tracker(**saved), fresh).state, saved)


def test_an_owners_names_and_shapes_are_checked(path):
    target = Tracker(mean=np.zeros(3), count=0)
    with pytest.raises(midrun.StateMismatch, match=r"(?s)count +not in the checkpoint.*mean +saved float64\[2\]"):
        through(path, Tracker(mean=np.ones(2)), target)
    assert_same(target.state, {"mean": np.zeros(3), "count": 0})


def test_an_owner_is_not_handed_a_dict_for_an_object(path):
    with pytest.raises(midrun.StateMismatch, match="rng +saved from an object"):
        through(path, Tracker(rng=Tracker(n=1)), Tracker(rng=None))


def test_one_owner_twice_needs_equal_values(path):
    target = Tracker(n=0)
    assert through(path, [Tracker(n=1), Tracker(n=1)], [target, target])[1].state == {"n": 1}
    with pytest.raises(midrun.StateMismatch, match="same object or memory as 0"):
        through(path, [Tracker(n=1), Tracker(n=2)], [target, target])


def test_register(path):
    class Interval:
        def __init__(self, low, high):
            self.low, self.high = low, high

    class Closed(Interval):
        pass

    with pytest.raises(midrun.UnsupportedState, match="midrun.register"):
        midrun.save(path, {"range": Interval(0, 1)})
    midrun.register(Interval, to_state=lambda i: copy.copy(vars(i)), from_state=lambda state: Interval(**state))
    target = Interval(0, np.zeros(2))
    saved = {"a": Interval(1, np.ones(2)), "b": Closed(2, np.ones(2))}
    restored = through(path, saved, {"a": target, "b": target})
    assert (type(restored["a"]), restored["a"].low, restored["b"].low) == (Interval, 1, 2)
    assert_same(restored["a"].high, np.ones(2))
    assert target.low == 0 and not target.high.any()
    assert_same(midrun.load(path)["a"], {"low": 1, "high": np.ones(2)})


@pytest.mark.parametrize(("kind", "error"), [(dict, ValueError), (object, ValueError), ("Interval", TypeError)])
def test_register_refuses(kind, error):
    with pytest.raises(error):
        midrun.register(kind, to_state=str, from_state=str)
