"""What kind of thing an object is, as far as looking inside it goes."""

import argparse
import array
import collections
import enum
import functools
import io
import os
import queue
import socket
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from midrun._introspect import rng

SCALARS = frozenset([type(None), bool, int, float, complex, str, bytes])
_FRAMEWORKS = {"torch", "torch_xla", "torchax", "jax", "jaxlib", "transformer_engine", "midrun"}
_RECORDS = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
# A model holds these, but they run it: what they change meanwhile is neither its state nor to be rolled back.
_DRIVERS = (
    ("lightning.pytorch", "Trainer"),
    ("pytorch_lightning", "Trainer"),
    ("lightning.fabric", "Fabric"),
    ("lightning_fabric", "Fabric"),
)
_THREADING = (type(threading.Lock()), type(threading.RLock()), threading.Thread, threading.Condition, threading.Event)


class Kind(enum.Enum):
    OPAQUE = "a number, a string, a class, or machinery of the standard library: nothing to look into"
    ARRAY = "a NumPy array or a torch tensor"
    RNG = "a random number generator"
    CONTAINER = "a dict, list, tuple, set or deque"
    CODE = "a function, bound method or partial, which holds its closure, object or arguments"
    STREAM = "a built-in iterator, a file, a queue or a socket: reading it cannot be undone"
    FRAMEWORK = "an object of torch's or JAX's own, whose attributes are mostly internals"
    OBJECT = "anything else with attributes"


_kinds: dict[type, Kind] = dict.fromkeys(SCALARS, Kind.OPAQUE)
_slots: dict[type, dict[str, Any]] = {}


def is_a(obj: Any, module: str, name: str) -> bool:
    """`isinstance`, for a class of a library that may not have been imported."""
    return isinstance(obj, getattr(sys.modules.get(module), name, ()))


def is_buffer(obj: Any) -> bool:
    """Whether it is one of the standard library's arrays, which are opaque and yet change in place."""
    return type(obj) in (bytearray, array.array)


def is_table(obj: Any) -> bool:
    """Whether it is a pandas table, whose values are hidden inside compiled objects."""
    return is_a(obj, "pandas", "DataFrame") or is_a(obj, "pandas", "Series")


def kind_of(obj: Any) -> Kind:
    return _kinds.get(type(obj)) or _kinds.setdefault(type(obj), _classify(obj))


def _classify(obj: Any) -> Kind:
    if isinstance(obj, np.ndarray) or is_a(obj, "torch", "Tensor"):
        return Kind.ARRAY
    if rng.handle(obj):
        return Kind.RNG
    if isinstance(obj, dict | list | tuple | set | collections.deque):
        return Kind.CONTAINER
    if isinstance(obj, types.FunctionType | types.MethodType | types.BuiltinMethodType | functools.partial):
        return Kind.CODE
    if any(is_a(obj, *each) for each in _DRIVERS):
        return Kind.OPAQUE
    if isinstance(obj, _RECORDS):
        return Kind.OBJECT
    package = package_of(type(obj))
    if package in sys.stdlib_module_names:
        streams = (Iterator, io.IOBase, queue.Queue, queue.SimpleQueue, socket.socket)
        is_channel = package == "multiprocessing" and (hasattr(obj, "get_nowait") or hasattr(obj, "recv"))
        return Kind.STREAM if isinstance(obj, streams) or is_channel else Kind.OPAQUE
    has_attributes = type(getattr(obj, "__dict__", None)) is dict or slots(obj)
    if not has_attributes or isinstance(obj, type | enum.Enum | threading.local | types.ModuleType):
        return Kind.OPAQUE
    return Kind.FRAMEWORK if package in _FRAMEWORKS and type(obj).__module__ != "torch.quasirandom" else Kind.OBJECT


def slots(obj: Any) -> dict[str, Any]:
    """The descriptors of its `__slots__`, by name."""
    if type(obj) not in _slots:
        declared = (item for base in type(obj).__mro__ if "__slots__" in vars(base) for item in vars(base).items())
        _slots[type(obj)] = {name: each for name, each in declared if type(each) is types.MemberDescriptorType}
    return _slots[type(obj)]


def package_of(code: Any) -> str:
    """The top-level package of a class or function."""
    return str(getattr(code, "__module__", None) or "").partition(".")[0]


def is_library(code: Any) -> bool:
    """Whether a class or function comes from the standard library or an installed package, and not from the user."""
    return _is_installed(package_of(code))


def is_transformer_engines(obj: Any) -> bool:
    """Whether its class or a base comes from Transformer Engine, whose own list of its classes is incomplete."""
    return "transformer_engine" in _packages_of(obj.__class__)


@functools.cache
def _packages_of(kind: type) -> frozenset[str]:
    return frozenset(map(package_of, kind.__mro__))


def is_framework(code: Any) -> bool:
    return package_of(code) in _FRAMEWORKS or package_of(code) in sys.stdlib_module_names


@functools.cache
def _is_installed(package: str) -> bool:
    if package in _FRAMEWORKS or package in sys.stdlib_module_names:
        return True
    folders = str(getattr(sys.modules.get(package), "__file__", "")).split(os.sep)
    return package != "__main__" and ("site-packages" in folders or "dist-packages" in folders)


def is_shared(values: Iterable[Any]) -> bool:
    """Whether an object with these attribute values holds a lock or a thread, as loggers and caches do.

    Other threads may be using such an object, so midrun neither rolls it back nor treats it as training state.
    """
    return any(isinstance(value, _THREADING) for value in values)


def is_imported(library: str) -> bool:
    """Whether the program has imported it. Keras 2 does not count: it is TensorFlow's alone."""
    module = sys.modules.get(library)
    return module is not None and (library != "keras" or not getattr(module, "__version__", "2.").startswith("2."))
