"""Lending the global generators to the user's data code, fast enough to do for each batch."""

import ctypes
import random
import sys
from typing import Any

import numpy as np
import torch
import xxhash

from midrun._introspect.private import gone

_States = tuple[Any, Any, Any, torch.Tensor]
_SMALL = np.random.SFC64(0)
_PYTHON: Any = random._inst


def _python_words() -> memoryview | None:
    """The memory of the global `random`, if it is laid out as ever. `getstate` and `setstate` take 25 µs."""
    _, words, _ = random.getstate()
    expected = np.array(words[-1:] + words[:-1], np.uint32).tobytes()
    if sys.implementation.name != "cpython" or type(_PYTHON).__basicsize__ < object.__basicsize__ + len(expected):
        return None
    memory = memoryview((ctypes.c_char * len(expected)).from_address(id(_PYTHON) + object.__basicsize__)).cast("B")
    return memory if memory == expected else None


_WORDS = _python_words()


def derive(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(parts).encode())


def seed_globals(python: int, numpy: int, cpu: int) -> None:
    # Other bits for each, since all three are Mersenne Twisters and one seed would give them the same numbers.
    random.seed(python)
    np.random.seed(numpy >> 32)
    torch.default_generator.manual_seed(cpu & 0xFFFFFFFF)


def show_initial_seed(seed: int) -> None:
    """Set what `torch.initial_seed()` returns, and nothing else."""
    state = torch.default_generator.get_state()
    state.numpy()[:8].view(np.uint64)[0] = seed
    torch.default_generator.set_state(state)
    if torch.initial_seed() != seed:
        raise gone("torch", "the seed at the start of a generator's state")


class Loan:
    """Whatever happens to the generators within a `with` block is undone. Seed them first thing in it."""

    def __init__(self) -> None:
        self._spare = np.random.MT19937(0)

    def __enter__(self) -> None:
        self._outer = _take()
        np.random.mtrand.set_bit_generator(self._spare)

    def __exit__(self, *_: object) -> None:
        _put(self._outer)


class OwnStream(Loan):
    """Each `with` block goes on drawing where the one before has stopped."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        super().__enter__()
        seed_globals(seed, seed, seed)
        self.__exit__()

    def __enter__(self) -> None:
        self._outer = _take()
        _put(self._inner)

    def __exit__(self, *_: object) -> None:
        self._inner = _take()
        _put(self._outer)


def _take() -> _States:
    """NumPy's bit generator is kept whole, as copying its state takes 90 µs. So it must be swapped out at once."""
    legacy: Any = np.random.mtrand._rand
    bits, legacy._bit_generator = legacy._bit_generator, _SMALL
    try:
        rest = legacy.get_state(legacy=False)  # for the cached normal, which a swap drops
    finally:
        legacy._bit_generator = bits
    python = random.getstate() if _WORDS is None else (bytes(_WORDS), _PYTHON.gauss_next)
    return python, bits, rest, torch.default_generator.get_state()


def _put(states: _States) -> None:
    python, bits, rest, cpu = states
    if _WORDS is None:
        random.setstate(python)
    else:
        _WORDS[:], _PYTHON.gauss_next = python
    np.random.mtrand.set_bit_generator(bits)
    if rest["has_gauss"]:
        np.random.set_state(rest | bits.state)
    torch.default_generator.set_state(cpu)
