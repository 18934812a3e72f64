"""Which job this process is part of, and a corner of that job's store that is its own."""

import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any

from midrun._distributed import compat
from midrun._distributed.stores import JaxStore, Store, TorchStore
from midrun._errors import CheckpointError

_EPOCH = "midrun/epoch"
_jobs: "weakref.WeakKeyDictionary[Any, Job]" = weakref.WeakKeyDictionary()


class Job:
    def __init__(self, size: int, rank: Callable[[], int], store: Callable[[], Store]) -> None:
        self.size, self._rank, self._store = size, rank, store
        self.channels = itertools.count()
        self.prefix: str | None = None  # set once every process has been seen
        self._nonce = os.urandom(6).hex().encode()
        self._nonces = [self._nonce]
        self._greeted: bytes | None = None
        self._lock = threading.Lock()

    @cached_property
    def rank(self) -> int:
        return self._rank()

    @cached_property
    def store(self) -> Store:
        return self._store()

    def connect(self) -> str | None:
        """Take the handshake as far as it goes without waiting.

        torchrun keeps its store when it restarts the workers, so old keys may be there. Process 0 picks a new
        prefix, and each other process believes it only once it is answered with its own nonce.
        """
        with self._lock:
            if self.prefix is None:
                self._welcome() if self.rank == 0 else self._greet()
        return self.prefix

    def not_greeted(self) -> list[int]:
        """The processes that the handshake waits for."""
        epoch = self._greeted
        if epoch is None or self.store.get(_key(epoch, "welcome")):
            return [0]
        return [rank for rank in range(1, self.size) if not self.store.get(_key(epoch, rank))] or [0]

    def _welcome(self) -> None:
        if self._greeted is None:
            self.store.set(_EPOCH, self._nonce)
            self._greeted = self._nonce
        while len(self._nonces) < self.size:
            if (nonce := self.store.get(_key(self._nonce, len(self._nonces)))) is None:
                return
            self._nonces.append(nonce)
        self.store.set(_key(self._nonce, "welcome"), b" ".join(self._nonces))
        self.prefix = _key(self._nonce, "channel")

    def _greet(self) -> None:
        if (epoch := self.store.get(_EPOCH)) is None:
            return
        if epoch != self._greeted:
            self.store.set(_key(epoch, self.rank), self._nonce)
            self._greeted = epoch
        if self._nonce in (self.store.get(_key(epoch, "welcome")) or b""):
            self.prefix = _key(epoch, "channel")


def _key(epoch: bytes, name: str | int) -> str:
    return f"midrun/{epoch.decode()}/{name}"


def _no_store() -> Store:
    raise AssertionError("a process that is alone has no store")


ALONE = Job(1, lambda: 0, _no_store)


def current() -> Job:
    """Asks no other process, and imports nothing."""
    # JAX first: such a job may use torch.distributed too, but only for its data.
    state = compat.jax_job() if sys.modules.get("jax") else None
    if state is not None and state.client is not None and state.num_processes > 1:
        return _jobs.setdefault(state, Job(state.num_processes, sys.modules["jax"].process_index, JaxStore))
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return _jobs.setdefault(dist.group.WORLD, Job(dist.get_world_size(), dist.get_rank, TorchStore))
    return ALONE


def for_collective() -> Job:
    """The `current` one, for work that all hosts must do together."""
    job = current()
    is_running = sys.modules.get("jax") and compat.has_jax_started()
    # The hosts of a TPU pod know of each other without a job.
    if job.size == 1 and is_running and (hosts := sys.modules["jax"].process_count()) > 1:
        raise CheckpointError(
            f"JAX runs on {hosts} processes, which have no way to agree on a checkpoint. Call "
            "jax.distributed.initialize() at the start of the script."
        )
    return job
