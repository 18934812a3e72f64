"""Small values that change when an array, an RNG or an iterator changes, so that no copy is needed to notice."""

import ctypes
import gc
import io
import itertools
import operator
import pickle
import sys
import types
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from midrun._introspect import compat, rng
from midrun._introspect.kinds import SCALARS, Kind, kind_of
from midrun._introspect.walk import members, walk

LARGE_BYTES = 64 << 20  # a dataset's array above this size is never copied
HASHED_BYTES = 1 << 20  # a larger tensor on an accelerator is summed there, rather than fetched and hashed


def rng_digest(obj: Any) -> Hashable:
    state = rng.handle_of(obj).get()
    return pickle.dumps(state) if isinstance(state, dict) else digest(state)


def digest(array: Any) -> Hashable:
    """A value that changes with the elements of a NumPy array or torch tensor.

    None for an array that is taken to be constant: it is read-only, is mapped from a file, or has no values.
    """
    if isinstance(array, np.ndarray):
        if not array.flags.writeable or isinstance(array, np.memmap):
            return None
        raw = array.tobytes() if array.dtype.hasobject else np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        return array.shape, xxhash.xxh3_64_intdigest(raw)
    if not is_dense(array):
        # It is sharded, sparse or lazy (reading an XLA tensor would run its graph), so go by its version.
        return None if array.is_inference() or array.is_meta else compat.tensor_version(array)
    values = array.detach().resolve_conj().resolve_neg().contiguous()
    if not values.is_cpu and values.nbytes > HASHED_BYTES:
        torch = sys.modules["torch"]
        words = values.view(-1).view(torch.int32 if values.nbytes % 4 == 0 else torch.uint8)
        return (
            array.shape,
            array.dtype,
            array.is_inference() or compat.tensor_version(array),
            words.sum(dtype=words.dtype).item(),
        )
    values = values.cpu()
    memory = (ctypes.c_char * values.nbytes).from_address(values.data_ptr()) if values.nbytes else b""
    return array.shape, array.dtype, xxhash.xxh3_64_intdigest(memory)


def deep_digest(value: Any) -> str:
    """A digest of everything that can be reached from a value. Equal values have the same one in any process."""

    def inside(_: Any, obj: Any) -> Iterable[tuple[Any, Any]]:
        is_open = kind_of(obj) in (Kind.CONTAINER, Kind.OBJECT, Kind.FRAMEWORK) and not isinstance(obj, set)
        return members(obj).items() if is_open else ()

    def part(obj: Any) -> Any:
        match kind_of(obj):
            case Kind.ARRAY:
                return digest(obj)
            case Kind.RNG:
                return rng_digest(obj)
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


def is_dense(tensor: Any) -> bool:
    """Whether a torch tensor is an ordinary one, with its values in its own memory."""
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or torch.nn.parameter.is_lazy(tensor):
        return False
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_xla:
        return False
    return bool(compat.has_storage(tensor) and (tensor.untyped_storage().nbytes() or not tensor.numel()))


def stream_position(stream: Any) -> Hashable:
    """Whatever can be seen of an iterator's progress. None for files and queues, most of which are logs."""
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
    # Iterators such as map, zip and cycle show their progress through the objects that they refer to.
    return tuple(stream_position(each) if isinstance(each, Iterator) else id(each) for each in gc.get_referents(stream))
