"""How a plan is printed."""

from typing import Any

from rich.console import Console
from rich.table import Table


def table(contents: dict[str, Any]) -> str:
    blocks = contents["blocks"]
    sums: dict[str, Any] = {key: sum(row[key] for row in blocks) for key in ("held", "flops", "moved", "time")}
    grid = Table("block", "recomputes", box=None, pad_edge=False)
    for heading in ("holds MiB", "+GFLOP", "+MiB moved", "+time"):
        grid.add_column(heading, justify="right")
    for row in (*blocks, {"name": "all", "choice": "", **sums}):
        numbers = _mib(row["held"]), f"{row['flops'] / 1e9:,.2f}", _mib(row["moved"]), f"{row['time']:.1%}"
        grid.add_row((row["name"] or "(model)") + " and loss" * ("is_loss" in row), row["choice"], *numbers)
    console = Console(width=1000, color_system=None, markup=False, force_jupyter=False)
    with console.capture() as text:
        console.print(grid)
    peak, budget, plain = (_mib(contents[key]) for key in ("peak", "budget", "plain"))
    return f"{text.get()}Peak {peak} MiB, within {budget} MiB. With no recompute, {plain} MiB."


def too_small(budget: int, least: int) -> str:
    return (
        f"No plan fits in {_mib(budget)} MiB. The smallest budget that can be met is {least} bytes ({_mib(least)} MiB)."
    )


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f}"
