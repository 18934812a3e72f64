"""Seeding the global RNGs for the user's data code, without disturbing those of the training loop.

With no workers, a dataset draws from the same global RNGs as the model's dropout. So their states are set aside before
each batch and put back after it, which has to be fast. Another thread that draws meanwhile sees the dataset's RNGs.
Only the RNGs of Python, NumPy and torch's CPU are covered.

How seeds are derived is part of the checkpoint format: a change would give resumed runs other batches.
"""

import random
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.random.mtrand import get_bit_generator, set_bit_generator
from torch.utils.data import DataLoader

from midrun._data import compat


def derive_seed(*parts: object) -> int:
    """A 64-bit seed that depends on all of `parts`."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode())


def seed_global_rngs(python: int, numpy: int, cpu: int) -> None:
    # NumPy and torch get different bits of the seed. All three are Mersenne Twisters, and might otherwise give the same
    # numbers.
    random.seed(python)
    np.random.seed(numpy >> 32)
    torch.default_generator.manual_seed(cpu & 0xFFFFFFFF)


class _GlobalStates(NamedTuple):
    python: tuple[Any, ...]
    numpy_bit_generator: Any  # the live object and not a copy, so it must be swapped out before anything draws
    numpy_cached_normal: dict[str, Any]
    torch_cpu: torch.Tensor


class ForkedRNGs:
    """Undoes whatever a `with` block does to the global RNGs. Seed them first thing in the block."""

    def __init__(self) -> None:
        self._scratch = np.random.MT19937(0)

    def __enter__(self) -> None:
        self._outside = _get_states()
        set_bit_generator(self._scratch)

    def __exit__(self, *_: object) -> None:
        _set_states(self._outside)


class PrivateRNGs:
    """A second set of global RNGs, in force only within `with` blocks. Each block draws on where the last stopped."""

    def __init__(self, start: int | dict[str, Any]) -> None:
        """From a seed, or from what `copy_global_rngs` has given."""
        with ForkedRNGs():
            seed_global_rngs(start, start, start) if isinstance(start, int) else _set_global_rngs(start)
            self._inside = _get_states()

    def make_global(self) -> None:
        """Have the real RNGs go on from where these are."""
        with self:
            states = copy_global_rngs()
        _set_global_rngs(states)

    def __enter__(self) -> None:
        self._outside = _get_states()
        _set_states(self._inside)

    def __exit__(self, *_: object) -> None:
        self._inside = _get_states()
        _set_states(self._outside)


def copy_global_rngs() -> dict[str, Any]:
    """As plain values and arrays."""
    version, words, normal = random.getstate()
    python = [version, np.array(words, np.uint32), normal]
    return {"python": python, "numpy": np.random.get_state(legacy=False), "torch": torch.get_rng_state().numpy()}


def _set_global_rngs(states: dict[str, Any]) -> None:
    version, words, normal = states["python"]
    random.setstate((version, tuple(words.tolist()), normal))
    if (kind := states["numpy"]["bit_generator"]) != type(get_bit_generator()).__name__:
        set_bit_generator(getattr(np.random, kind)())
    np.random.set_state(states["numpy"])
    torch.set_rng_state(torch.from_numpy(states["torch"]))


def draw_as_bare_loader(loader: DataLoader[Any], epoch: int) -> None:
    """`iter(loader)` draws its workers' seed, even if it has none. Whatever is drawn later depends on that."""
    if not (epoch and loader.persistent_workers):
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)


def _get_states() -> _GlobalStates:
    return _GlobalStates(
        random.getstate(),
        get_bit_generator(),
        compat.numpy_cached_normal(),
        torch.default_generator.get_state(),
    )


def _set_states(states: _GlobalStates) -> None:
    random.setstate(states.python)
    set_bit_generator(states.numpy_bit_generator)  # this drops the cached normal
    if states.numpy_cached_normal["has_gauss"]:
        np.random.set_state(states.numpy_cached_normal | states.numpy_bit_generator.state)
    torch.default_generator.set_state(states.torch_cpu)
