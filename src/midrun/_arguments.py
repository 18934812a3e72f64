"""Checking the arguments of public functions, as people type them or read them from a config file."""

import math
import numbers
import operator
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any


def as_number(value: Any) -> int | float | None:
    """None for what is no number. A command line gives every number as a string, and YAML gives `1e3` as one."""
    if isinstance(value, bool):
        return None
    for convert in (int, float) if isinstance(value, str) else (operator.index,):
        with suppress(TypeError, ValueError):
            return convert(value)
    return float(value) if isinstance(value, numbers.Real) else None


def whole_number(value: Any, argument: str, least: int) -> int:
    _check_separator(value, argument)
    if (number := as_number(value)) is None or not (type(number) is int or float(number).is_integer()):
        got = repr(value) if isinstance(value, str | float) else f"a {type(value).__name__}"
        raise TypeError(f"{argument} must be a whole number; got {got}.")
    if number < least:
        raise ValueError(f"{argument} must be at least {least}; got {value}.")
    return int(number)


def seconds(value: Any, argument: str, kinds: str = "a number of seconds") -> float:
    """A positive number of seconds, or a duration. `kinds` says what else the argument may be."""
    _check_separator(value, argument)
    number = value.total_seconds() if isinstance(value, timedelta) else as_number(value)
    if number is None and isinstance(value, str):
        import pytimeparse2  # only now, since it imports dateutil

        if re.fullmatch(r"\s*\d+:\d+\s*", value):
            raise _ambiguous(argument, value, "hours and minutes, or minutes and seconds", "'1h 30m' or '1m 30s'")
        if re.fullmatch(r"\s*[\d.]+\s*M\s*", value):
            raise _ambiguous(argument, value, "millions, months or minutes", "'1e6' or '1min'")
        number = pytimeparse2.parse(value)
    if number is None or not 0 < number < math.inf:
        raise ValueError(f"{argument} is {kinds} or a duration such as '30s', '10min' or '1h 30m'; got {value!r}.")
    return float(number)


def as_bytes(value: Any, argument: str) -> int:
    """A number of bytes, or a size with a unit."""
    _check_separator(value, argument)
    number = as_number(value)
    if number is None and isinstance(value, str):
        import bitmath  # only now, since it takes a tenth of the time that importing midrun does

        if re.fullmatch(r"\s*[\d.]+\s*[kmgt]\s*", value, re.IGNORECASE):
            raise _ambiguous(argument, value, "a power of 1,000 or of 1,024", "'8GB' or '8GiB'")
        with suppress(ValueError):
            text = re.sub("b$", "B", value.strip())  # nobody means bits
            number = bitmath.parse_string(text, system=bitmath.SI, strict=False).bytes
    # A small fraction would be meant as a share.
    if number is None or not (number in (0, 1) or 2 <= number < math.inf):
        raise ValueError(
            f"{argument} is a number of bytes, or a string with a unit, such as '512MiB' or '8GB'; got {value!r}."
        )
    return int(number)


def _check_separator(value: Any, argument: str) -> None:
    if isinstance(value, str) and re.search(r"\d,\d|^\s*[1-9]\d{0,2}\.000\s*$", value):
        raise _ambiguous(
            argument, value, "written with a thousands separator, or with a decimal one", "'1500' or '1.5'"
        )


def _ambiguous(argument: str, value: str, readings: str, examples: str) -> ValueError:
    return ValueError(f"{argument}={value!r} is ambiguous: it could be {readings}. Write it like {examples}.")


def flags(**given: Any) -> None:
    """Reject strings: "false" from a config file would count as True."""
    for argument, value in given.items():
        if isinstance(value, str):
            raise TypeError(f"{argument} is True or False; got the string {value!r}.")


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
