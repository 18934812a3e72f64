"""Element types by their stored name."""

import ast
import importlib
from functools import cache
from typing import Any

import numpy as np

DType = np.dtype[Any]

SAFETENSORS = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}

# Bytes for each element of the types that safetensors lacks. Types under 8 bits take a whole byte.
_OTHERS = {
    "complex128": 16,
    **dict.fromkeys(["complex32", "bcomplex32"], 4),
    "bits16": 2,
    **{f"{sign}int{bits}": 1 for sign in ("", "u") for bits in range(1, 8)},
    **dict.fromkeys(["bits1x8", "bits2x4", "bits4x2", "bits8", "float4_e2m1fn", "float4_e2m1fn_x2"], 1),
    **dict.fromkeys(["float6_e2m3fn", "float6_e3m2fn", "float8_e3m4", "float8_e4m3"], 1),
    **dict.fromkeys(["float8_e4m3b11fnuz", "float8_e5m3fnu"], 1),
}

NAMES = frozenset(SAFETENSORS) | frozenset(_OTHERS)


def extended() -> Any:
    """Imported on first use, since that can take most of a second."""
    return importlib.import_module("ml_dtypes")


@cache
def to_numpy(name: str) -> DType:
    """The NumPy type for a stored name; raw bytes where NumPy has none. Raises `ValueError`."""
    if name in NAMES:
        scalar = getattr(np, "bool_" if name == "bool" else name, None) or getattr(extended(), name, None)
        return np.dtype(scalar or f"V{_OTHERS[name]}")
    try:
        if name.startswith("numpy:") and len(name) < 1 << 16:
            dtype: DType = np.lib.format.descr_to_dtype(ast.literal_eval(name.removeprefix("numpy:")))
            # Object arrays would turn stored bytes into pointers.
            if not dtype.hasobject and dtype.itemsize and not dtype.shape:
                return dtype
    except (SyntaxError, TypeError, ValueError, LookupError, OverflowError, RecursionError, MemoryError):
        pass
    raise ValueError(f"unknown dtype {name[:200]!r}")


@cache
def from_numpy(dtype: DType) -> str | None:
    """The stored name of a NumPy type, or None if its bytes are not its value."""
    if dtype.name in NAMES and dtype.isnative:
        return dtype.name
    if dtype.hasobject:
        return None
    name = f"numpy:{np.lib.format.dtype_to_descr(dtype)!r}"
    try:
        return name if to_numpy(name) == dtype else None
    except ValueError:
        return None


@cache
def itemsize(name: str) -> int:
    return to_numpy(name).itemsize


@cache
def category(name: str) -> str:
    """One of "bool", "int", "float" and "complex", or "" for what is not a number."""
    scalar = to_numpy(name).type
    if scalar in (np.void, np.timedelta64):
        return ""
    return next((kind for kind in ("bool", "int", "complex", "float") if kind in scalar.__name__), "")


def describe(name: str, shape: tuple[int, ...]) -> str:
    return f"{name}{list(shape)}"
