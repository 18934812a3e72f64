"""Printing. A checkpoint may come from anybody, so it is shown as text, never as markup or terminal codes."""

import json
import math
import sys
from collections.abc import Sequence
from typing import Any


def text(value: object, keep: str = "") -> str:
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in str(value))


def say(message: str, *, error: bool = False) -> None:
    print(text(message, "\n"), file=sys.stderr if error else sys.stdout)


def rows(header: Sequence[str], body: Sequence[Sequence[object]]) -> None:
    """One line for each row, however long, so that the output can be searched."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*header, box=None, show_header=bool(header), pad_edge=False)
    for row in body:
        table.add_row(*(Text(text(cell)) for cell in row))
    for line in Console(width=1 << 20).render_lines(table, pad=False) if body else ():
        print("".join(segment.text for segment in line).rstrip())


def as_json(value: Any) -> None:
    print(json.dumps(_jsonable(value), indent=2))


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_jsonable, value))
    plain = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
    return value if plain else repr(value)


def short(value: object) -> str:
    spelled = f"{value:.6g}" if isinstance(value, float) else repr(value)
    return spelled if len(spelled) <= 60 else f"{spelled[:57]}..."
