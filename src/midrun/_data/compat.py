"""Every private name of another library that this package uses."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from midrun._introspect.compat import NUMPY_RNG, bit_generator_of
from midrun._introspect.private import gone

# NumPy

bit_generator_of(NUMPY_RNG)  # raises if the attribute is gone, so that it can be used directly for each batch
_TINY_BIT_GENERATOR = np.random.SFC64(0)


def numpy_cached_normal() -> dict[str, Any]:
    """A state whose "has_gauss" and "gauss" are those of NumPy's global RNG. Its other entries mean nothing.

    NumPy shows these two only in the full state, and copying a Mersenne Twister's takes 90 µs. So a bit generator with
    a tiny state stands in for the length of the call.
    """
    own, NUMPY_RNG._bit_generator = NUMPY_RNG._bit_generator, _TINY_BIT_GENERATOR
    try:
        return NUMPY_RNG.get_state(legacy=False)  # type: ignore[no-any-return]
    finally:
        NUMPY_RNG._bit_generator = own


# torch

# The attributes by which torch's samplers, `BatchSampler` and `Subset` select samples. These names are saved.
SELECTION_ATTRIBUTES = ("indices", "weights", "num_samples", "_num_samples", "batch_size")


def set_initial_seed(seed: int) -> None:
    """Set what `torch.initial_seed()` returns, and nothing else."""
    state = torch.default_generator.get_state()
    state.numpy()[:8].view(np.uint64)[0] = seed
    torch.default_generator.set_state(state)
    if torch.initial_seed() != seed:
        raise gone("torch", "the seed at the start of a generator's state")


def set_worker_dataset(dataset: Any) -> None:
    """Set `get_worker_info().dataset`, which torch makes read-only."""
    object.__setattr__(get_worker_info(), "dataset", dataset)


# Hugging Face's datasets. These functions are given datasets of any kind, so a missing attribute is no error.


def node_split(dataset: Any) -> list[int] | None:
    """The rank and world size that were given to `split_dataset_by_node`, if it made this dataset."""
    split: Any = getattr(dataset, "_distributed", None)
    return [split.rank, split.world_size] if hasattr(split, "world_size") else None


def has_unsaved_buffer(obj: Any) -> bool:
    """Whether it is the stage that `shuffle` adds, whose `state_dict` leaves out the shuffle buffer."""
    return type(obj).__name__ == "BufferShuffledExamplesIterable"


def unshare_epoch(obj: Any) -> None:
    """Give this process its own copy of the epoch, which a dataset keeps in memory that all workers share."""
    if isinstance(epoch := getattr(obj, "_epoch", None), torch.Tensor) and epoch.is_shared():
        epoch.data = epoch.clone()
