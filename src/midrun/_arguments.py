"""Checking the arguments of public functions, as people type them or read them from a config file."""

import math
import operator
import re
from collections.abc import Mapping
from typing import Any

_UNITS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def whole_number(value: Any, argument: str, least: int) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} must be a whole number; got a {type(value).__name__}.") from None
    if number < least:
        raise ValueError(f"{argument} must be at least {least}; got {number}.")
    return number


def seconds(value: Any, complaint: str) -> float:
    """A positive number of seconds, or a duration with a unit."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*", value) if isinstance(value, str) else None
    number = float(match[1]) * _UNITS.get(match[2], 0) if match else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 < number < math.inf:
        raise ValueError(f"{complaint} or a duration such as '30s', '10min' or '2h'; got {value!r}.")
    return float(number)


def flags(**given: Any) -> None:
    """Reject strings: "false" from a config file would count as True."""
    for argument, value in given.items():
        if isinstance(value, str):
            raise TypeError(f"{argument} is True or False; got the string {value!r}.")


def as_bytes(value: Any, argument: str) -> int:
    """A number of bytes, or a size with a unit."""
    if isinstance(value, float) and 2 <= value < math.inf:  # less would be meant as a share
        return int(value)
    if not isinstance(value, str | float):
        return whole_number(value, argument, 0)
    if not (match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([KMGT])(i?)B\s*", str(value))):
        raise ValueError(
            f"{argument} is a number of bytes, or a string with a unit, such as '512MiB' or '8GB'; got {value!r}."
        )
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("KMGT".index(match[2]) + 1))


def check_is_metrics(metrics: Any) -> None:
    """Without looking at the values, which would wait for an accelerator."""
    if metrics is not None and not isinstance(metrics, Mapping):
        raise TypeError(f"metrics is a dict of numbers, such as {{'val_loss': 0.3}}; got a {type(metrics).__name__}.")


def as_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    check_is_metrics(metrics)
    numbers = {}
    for name, value in (metrics or {}).items():
        try:
            if not isinstance(name, str) or isinstance(value, str | bytes):
                raise TypeError
            numbers[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(
                f"metrics maps names to single numbers; got {name!r}: a {type(value).__name__}. "
                "Reduce it to one number, or put it in the state."
            ) from None
    return numbers
