"""Finding what a region can read and change: from its callable and arguments, down.

Modules, arguments and what they hold are the region's *own*, and their contents are replayed. What a function merely
refers to, in its closure or globals, is only searched for modules, generators and tensors; so a log that a hook
appends to stays as the hook left it.
"""

import functools
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from midrun import _frameworks
from midrun._data.fingerprint import is_a
from midrun._tree.nodes import Controls

_DEPTH = 5  # of containers and objects below a module
_SEARCH_DEPTH = 3
_LONG = 1000  # the items of a longer container are taken for data
_HUGE = 100_000  # and a longer one for constant
_ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes, type, range, slice, types.ModuleType])
# Machinery, which is not to be set back.
_FOREIGN = sys.stdlib_module_names | {"torch", "torch_xla", "torchax", "jax", "jaxlib", "transformer_engine", "midrun"}
_SHARED = (type(threading.Lock()), type(threading.RLock()), threading.Thread, threading.Condition, threading.Event)
# Keras's ways from one layer to the whole model.
_LINKS = ("_inbound_nodes", "_outbound_nodes", "_tracker", "entry_layer")

Visit = Callable[["Reach", Any, int, bool], None]
_visits: dict[type, Visit] = {}


class _Slot:
    """One of an object's `__slots__`, made to look like a closure's cell."""

    def __init__(self, obj: Any, member: Any) -> None:
        self._obj, self._member = obj, member

    cell_contents = property(
        lambda self: self._member.__get__(self._obj),
        lambda self, value: self._member.__set__(self._obj, value),
        lambda self: self._member.__delete__(self._obj),
    )


@functools.cache
def _slots(kind: type) -> list[Any]:
    declared = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [member for base in declared for member in vars(base).values() if type(member) is types.MemberDescriptorType]


class Reach:
    def __init__(self, *roots: Any) -> None:
        self.modules: list[Any] = []
        self.containers: list[Any] = []  # among them the `__dict__` of each object
        self.cells: list[Any] = []
        self.globals: list[tuple[dict[str, Any], str]] = []
        self.arrays: list[Any] = []  # tensors and NumPy arrays
        self.holders: list[tuple[Any, str]] = []  # of JAX arrays, with the attribute
        self.generators: list[Controls] = []
        self._seen: dict[int, bool] = {}
        self._todo: deque[tuple[Any, int, bool]] = deque()
        self.add(roots)

    def add(self, roots: Iterable[Any]) -> None:
        self._push(roots, _DEPTH, True)
        while self._todo:
            obj, depth, own = self._todo.popleft()
            before = self._seen.get(id(obj))
            if before is None or own > before:
                self._seen[id(obj)] = own
                visit = _visits.get(type(obj)) or _visits.setdefault(type(obj), _visit_for(obj))
                visit(self, obj, depth, own)

    def _push(self, objects: Iterable[Any], depth: int, own: bool) -> None:
        if depth >= 0:
            self._todo.extend((obj, depth, own) for obj in objects if type(obj) not in _ATOMS)

    def _once(self, obj: Any) -> None:
        self._seen[id(obj)] = True

    def _container(self, obj: Any, depth: int, own: bool) -> None:
        if own and len(obj) <= _HUGE and not isinstance(obj, tuple):
            self.containers.append(obj)
        if obj and len(obj) <= _LONG:
            self._push(obj.values() if isinstance(obj, dict) else obj, depth - 1, own)

    def _object(self, obj: Any, depth: int, own: bool) -> None:
        # One with a lock is in use by other threads, which would see it set back.
        attributes, slots = getattr(obj, "__dict__", None), [_Slot(obj, each) for each in _slots(obj.__class__)]
        slotted = [getattr(slot, "cell_contents", None) for slot in slots]
        if not any(isinstance(value, _SHARED) for value in (*(attributes or {}).values(), *slotted)):
            if attributes is not None:
                self._attributes(attributes, depth - 1, own)
            self.cells += slots if own else []
            self._push(slotted, depth - 1, own)

    def _attributes(self, attributes: dict[str, Any], depth: int, own: bool, skip: tuple[str, ...] = _LINKS) -> None:
        if own:
            self.containers.append(attributes)
        self._push((value for name, value in attributes.items() if name not in skip), depth, own)

    def _module(self, module: Any, depth: int, own: bool) -> None:
        self._once(module)
        self.modules.append(module)
        if is_engine(module):
            # Transformer Engine replays its own state.
            hooks = module._forward_hooks, module._forward_pre_hooks
            self._push((module._modules, module._buffers, *hooks, *module._parameters.values()), _DEPTH, True)
            self._push(vars(module).values(), 0, False)  # for the generators of a subclass
        elif "_is_fsdp_managed_module" in vars(module):
            # FSDP2 swaps the parameters as it gathers and frees them.
            self._attributes(vars(module), _DEPTH, True, (*_LINKS, "_parameters"))
            self._push(module._parameters.values(), _DEPTH, True)
        else:
            self._attributes(vars(module), _DEPTH, True)

    def _function(self, function: types.FunctionType, depth: int, own: bool) -> None:
        self._once(function)
        depth = min(depth - 1, _SEARCH_DEPTH)
        held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            try:
                held.append(cell.cell_contents)
            except ValueError:  # not assigned yet
                continue
            self.cells.append(cell)
        if not _is_foreign(function.__globals__.get("__name__", "")):
            names = [name for name in _names(function.__code__) if name in function.__globals__]
            self.globals += [(function.__globals__, name) for name in names]
            held += [function.__globals__[name] for name in names]
        self._push(held, depth, False)

    def _method(self, method: types.MethodType, depth: int, own: bool) -> None:
        self._push((method.__self__, method.__func__), depth, own)

    def _partial(self, partial: "functools.partial[Any]", depth: int, own: bool) -> None:
        self._push((partial.func, *partial.args, *partial.keywords.values()), depth, own)

    def _wrapper(self, wrapper: Any, depth: int, own: bool) -> None:
        self._push([vars(wrapper).get("__wrapped__")], depth, own)

    def _array(self, array: Any, depth: int, own: bool) -> None:
        # Deeper in a closure, it is more likely a record of the outputs than an input.
        if own or depth >= _SEARCH_DEPTH - 1:
            self._once(array)
            self.arrays.append(array)

    def _holder(self, holder: Any, depth: int, own: bool) -> None:
        self._once(holder)
        self.holders.append((holder, "_value" if is_a(holder, "keras", "Variable") else "_elem"))
        self._push([vars(holder).get("_value")], _DEPTH, True)

    def _view(self, view: Any, depth: int, own: bool) -> None:
        self._push([view.parent], depth, own)

    def _generator(self, generator: Any, depth: int, own: bool) -> None:
        self._once(generator)
        self.generators.append(_frameworks.generator_finder()(generator))  # type: ignore[arg-type]

    def _builtin(self, method: Any, depth: int, own: bool) -> None:
        if isinstance(
            holder := getattr(method, "__self__", None), random.Random | np.random.Generator | np.random.RandomState
        ):
            self._push([holder], depth, own)

    def _nothing(self, obj: Any, depth: int, own: bool) -> None:
        pass


def is_engine(module: Any) -> bool:
    """By its bases' homes, since Transformer Engine's own list of its classes lacks some."""
    return _is_engine_type(module.__class__)


@functools.cache
def _is_engine_type(kind: type) -> bool:
    return any(base.__module__.partition(".")[0] == "transformer_engine" for base in kind.__mro__)


def _is_foreign(module_name: str) -> bool:
    return module_name.partition(".")[0] in _FOREIGN and module_name != "torch.quasirandom"


def _visit_for(obj: Any) -> Visit:
    if is_a(obj, "torchax.tensor", "Tensor") or is_a(obj, "keras", "Variable"):
        return Reach._holder
    if is_a(obj, "torchax.view", "View"):
        return Reach._view
    if is_a(obj, "torch", "Tensor") or isinstance(obj, np.ndarray):
        return Reach._array
    if is_a(obj, "torch.nn", "Module") or is_a(obj, "keras", "Layer"):
        return Reach._module
    if _frameworks.generator_finder()(obj):
        return Reach._generator
    for kind, visit in [
        (dict | list | tuple | set | deque, Reach._container),
        (types.FunctionType, Reach._function),
        (types.MethodType, Reach._method),
        (types.BuiltinMethodType, Reach._builtin),
        (functools.partial, Reach._partial),
        (types.SimpleNamespace, Reach._object),
    ]:
        if isinstance(obj, kind):
            return visit
    if "__wrapped__" in getattr(obj, "__dict__", ()):
        return Reach._wrapper
    plain = isinstance(getattr(obj, "__dict__", None), dict) or _slots(obj.__class__)
    if isinstance(obj, threading.local | types.ModuleType) or is_a(obj, "torch.utils.data", "Dataset") or not plain:
        return Reach._nothing
    return Reach._nothing if _is_foreign(type(obj).__module__) else Reach._object


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = (name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names(constant))
    return tuple({*code.co_names, *inner})
