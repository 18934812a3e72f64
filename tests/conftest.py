import os

import pytest

# Before JAX starts; child processes inherit it.
os.environ["JAX_NUM_CPU_DEVICES"] = "8"

pytest.register_assert_rewrite("support")


@pytest.fixture
def path(tmp_path):
    """A path that does not exist yet."""
    return tmp_path / "ckpt"
