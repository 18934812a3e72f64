"""What one object held at one time: whether that has changed, and putting it back in place."""

import ctypes
import gc
import io
import itertools
import operator
import pickle
import sys
import types
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from midrun._introspect import rng
from midrun._introspect.kinds import SCALARS, Kind, kind_of
from midrun._introspect.walk import assign, members, remove, sample, set_items, walk

LARGE_BYTES = 64 << 20  # a dataset's array beyond this is not copied
_FETCHED = 1 << 20  # a larger tensor is summed on its device, not fetched


class Contents:
    """One level deep: the members of a container or object by identity, an array's values, a generator's state.

    A stream's position, and an array with `copies=False`, can be compared but not put back. `sampled` compares
    only some rows of an array, or a `sample` of a container.
    """

    __slots__ = ("_digest", "_sampled", "kind", "obj", "then")

    def __init__(self, obj: Any, *, copies: bool = True, sampled: bool = False) -> None:
        self.obj, self.kind, self._sampled = obj, kind_of(obj), sampled
        self.then: Any = None
        self._digest = self._digest_now()
        if self.kind is Kind.RNG:
            self.then = rng.handle_of(obj).get()
        elif self.kind is Kind.ARRAY:
            if copies and self._digest is not None:
                self.then = obj.copy() if isinstance(obj, np.ndarray) else obj.detach().clone()
        elif self.kind is not Kind.STREAM and not sampled:
            self.then = list(obj) if isinstance(obj, list | tuple | set | deque) else dict(members(obj))

    @property
    def is_partial(self) -> bool:
        """Of an array: whether there are rows that may change, and are not compared."""
        return self._sampled and self._digest is not None and is_large(self.obj, _FETCHED - 1)

    def is_same(self) -> bool:
        if self._sampled or self.kind in (Kind.ARRAY, Kind.RNG, Kind.STREAM):
            return self._digest_now() == self._digest
        return holds(self.obj if type(self.then) is list else members(self.obj), self.then)

    def put_back(self) -> None:
        if self.then is None or self.is_same():
            return
        if self.kind is Kind.RNG:
            rng.handle_of(self.obj).set(self.then)
        elif self.kind in (Kind.ARRAY, Kind.CONTAINER):
            overwrite(self.obj, self.then)
        else:
            now = dict(members(self.obj))
            for key in now.keys() - self.then.keys():
                remove(self.obj, key)
            for key, value in self.then.items():
                if key not in now or now[key] is not value:
                    assign(self.obj, key, value)

    def _digest_now(self) -> Hashable:
        if self.kind is Kind.RNG:
            state = rng.handle_of(self.obj).get()
            return pickle.dumps(state) if isinstance(state, dict) else digest(state)
        if self.kind is Kind.ARRAY:
            return digest(_some_rows(self.obj) if self._sampled else self.obj)
        if self._sampled:
            return len(self.obj), *(each if type(each) in SCALARS else id(each) for _, each in sample(self.obj))
        return _position(self.obj) if self.kind is Kind.STREAM else None


def holds(container: Any, items: Any) -> bool:
    """Whether a container has these very items, in this order. Equal numbers and strings count as the same."""
    if len(container) != len(items) or not _all_same(container, items):
        return False
    return not isinstance(items, Mapping) or _all_same(container.values(), items.values())


def _all_same(now: Any, then: Any) -> bool:
    return all(map(operator.is_, now, then)) or all(map(is_same_value, now, then))


def is_same_value(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in SCALARS and bool(a == b))


def overwrite(obj: Any, contents: Any) -> None:
    """Give an array, container or generator other contents, in place."""
    if generator := rng.handle(obj):
        generator.set(contents)
    elif isinstance(obj, np.ndarray):
        obj[...] = contents
    elif kind_of(obj) is not Kind.ARRAY:
        set_items(obj, contents)
    elif (obj.shape, obj.dtype) == (contents.shape, contents.dtype):
        obj.data.copy_(contents)
    else:
        obj.data = contents.to(obj.device, copy=True)


def digest(array: Any) -> Hashable:
    """Changes with an array's values. None for one that cannot change: it is read-only, or a file's, or has none."""
    if isinstance(array, np.ndarray):
        if not array.flags.writeable or isinstance(array, np.memmap):
            return None
        raw = array.tobytes() if array.dtype.hasobject else np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        return array.shape, xxhash.xxh3_64_intdigest(raw)
    if not is_dense(array):
        # Sharded, sparse, or lazy as XLA's are, where reading would run the graph.
        return None if array.is_inference() or array.is_meta else array._version
    values = array.detach().resolve_conj().resolve_neg().contiguous()
    if not values.is_cpu and values.nbytes > _FETCHED:
        torch = sys.modules["torch"]
        words = values.view(-1).view(torch.int32 if values.nbytes % 4 == 0 else torch.uint8)
        return array.shape, array.dtype, array.is_inference() or array._version, words.sum(dtype=words.dtype).item()
    values = values.cpu()
    memory = (ctypes.c_char * values.nbytes).from_address(values.data_ptr()) if values.nbytes else b""
    return array.shape, array.dtype, xxhash.xxh3_64_intdigest(memory)


def deep_digest(value: Any) -> str:
    """Of all that can be reached from a value. It is the same in another process, if the values are."""

    def inside(_: Any, obj: Any) -> Iterable[tuple[Any, Any]]:
        is_open = kind_of(obj) in (Kind.CONTAINER, Kind.OBJECT, Kind.FRAMEWORK) and not isinstance(obj, set)
        return members(obj).items() if is_open else ()

    def part(obj: Any) -> Any:
        match kind_of(obj):
            case Kind.ARRAY | Kind.RNG:
                return Contents(obj, copies=False)._digest
            case Kind.STREAM:
                variables = obj.gi_frame.f_locals.values() if getattr(obj, "gi_frame", None) else ()
                counter = repr(obj) if type(obj) is itertools.count else operator.length_hint(obj)
                return counter, [each for each in variables if type(each) in SCALARS]
        return type(obj).__name__, [each for _, each in inside(None, obj) if type(each) in SCALARS]

    parts = [value] if type(value) in SCALARS else [part(obj) for _, obj in walk([(None, value)], inside)]
    return xxhash.xxh3_64_hexdigest(ascii(parts).encode())


def is_large(obj: Any, limit: int = LARGE_BYTES) -> bool:
    is_strided = kind_of(obj) is Kind.ARRAY and str(getattr(obj, "layout", "strided")).endswith("strided")
    return bool(is_strided and obj.nbytes > limit)


def _some_rows(array: Any) -> Any:
    return array[:: 1 + array.nbytes // _FETCHED] if array.ndim else array


def is_dense(tensor: Any) -> bool:
    """Whether a torch tensor is an ordinary one, with its values in its own memory."""
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or torch.nn.parameter.is_lazy(tensor):
        return False
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_xla:
        return False
    return bool(torch._C._has_storage(tensor) and (tensor.untyped_storage().nbytes() or not tensor.numel()))


def _position(stream: Any) -> Hashable:
    """As much as shows of how far an iterator has come. Files and queues show nothing: most are logs."""
    if isinstance(stream, types.GeneratorType):
        frame = stream.gi_frame
        return frame and (
            frame.f_lasti,
            *(each if type(each) in SCALARS else id(each) for each in frame.f_locals.values()),
        )
    if not isinstance(stream, Iterator) or isinstance(stream, io.IOBase):
        return None
    if hasattr(stream, "__length_hint__") or type(stream) is itertools.count:
        return operator.length_hint(stream), repr(stream)
    # Those such as map, zip and cycle show it by what they hold.
    return tuple(_position(each) if isinstance(each, Iterator) else id(each) for each in gc.get_referents(stream))
