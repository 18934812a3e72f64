"""The lazy view."""

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis.extra import numpy as npst
from support import assert_same, damage

import midrun

CUBE = np.arange(70 * 90 * 110, dtype=np.int32).reshape(70, 90, 110)


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    path = tmp_path_factory.mktemp("cube")
    midrun.save(path, {"cube": CUBE})
    return midrun.open(path)["cube"]


@seed(0)
@settings(max_examples=300, deadline=None, database=None)
@given(npst.basic_indices(CUBE.shape, allow_newaxis=True))
def test_indexing_is_numpys(cube, index):
    assert_same(cube[index], CUBE[index])


@pytest.mark.parametrize(
    ("index", "error"), [(70, IndexError), ((0, 0, 0, 0), IndexError), ([1], TypeError), (True, TypeError)]
)
def test_a_bad_index(cube, index, error):
    with pytest.raises(error):
        cube[index]


def test_it_is_a_mapping_with_facts(path):
    midrun.save(path, {"m": {"w": np.ones((2, 3), "f2"), "s": np.int8(3)}, "n": 5}, metadata={"git": "abc", "lr": (1,)})
    with midrun.open(path) as checkpoint:
        assert list(checkpoint) == ["m/w", "m/s", "n"]
        assert (checkpoint["n"], checkpoint["m/w"].shape, checkpoint["m/w"].dtype) == (5, (2, 3), np.float16)
        assert checkpoint["m/s"][()] == 3 and np.asarray(checkpoint["m/w"]).sum() == 6
        assert (checkpoint.step, checkpoint.metadata, checkpoint.metrics) == (None, {"git": "abc", "lr": (1,)}, {})
        with pytest.raises(KeyError, match="closest: m/w"):
            checkpoint["m/ww"]


def test_a_run_opens_at_its_newest_step_or_the_given_one(path):
    with midrun.Checkpointer(path) as ckpt:
        for step in (1, 2):
            ckpt.save(step, {"n": step}, metrics={"loss": np.float32(step)})
    assert (midrun.open(path).step, midrun.open(path, step=1).metrics) == (2, {"loss": 1.0})
    assert "@midrun/random/python/words" in midrun.open(path)
    assert midrun.load(path, step=1) == {"n": 1}


def test_a_slice_reads_and_verifies_only_its_blocks(path):
    rows = np.arange(5 << 18, dtype=np.int32).reshape(5, -1)
    midrun.save(path, {"rows": rows})
    damage(path, "rows", offset=(1 << 20) + 1000)
    leaf = midrun.open(path)["rows"]
    assert_same(leaf[::2, :5], rows[::2, :5])
    with pytest.raises(midrun.CorruptCheckpoint, match="rows fails its checksum"):
        leaf[1, -1]
