"""The commands. The status is 0 for yes, 1 for no (damaged, different, not exact), 2 for an error."""

import dataclasses
import os
import re
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from midrun import _patterns
from midrun._array import dtypes
from midrun._checkpoint import average as averaging
from midrun._checkpoint import convert as converting
from midrun._checkpoint.api import open_source
from midrun._checkpoint.run.retention import Retention
from midrun._checkpoint.view import Checkpoint
from midrun._cli import inspection, output, runs
from midrun._cli.check import EXACT, ResumeCheck
from midrun._cli.output import say, short
from midrun._errors import CheckpointError, CorruptCheckpoint, DanglingLink, OutsideLink, Vanished
from midrun._io.source import Source
from midrun._io.storage import folder_at
from midrun._log import size
from midrun._progress import progress_bar
from midrun._state.surgery import Surgery
from midrun._version import __version__

app = typer.Typer(
    help="Look into, compare, convert, average and prune checkpoints, in folders and buckets.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

SourcePath = Annotated[str, typer.Argument(help="A checkpoint of any format, or a run.")]
RunPath = Annotated[str, typer.Argument(help="The folder or URL of a run.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Step = Annotated[int | None, typer.Option(help="Which step of a run; by default the newest.")]
Select = Annotated[list[str] | None, typer.Option(help="Only the leaves that match this pattern. May be repeated.")]
Destination = Annotated[
    str,
    typer.Argument(
        help="A folder, or a file that ends in .safetensors, .pt, .pth, .bin, .ckpt, .keras or .weights.h5."
    ),
]
Format = Annotated[
    str | None, typer.Option(metavar="|".join(converting.FORMATS), help="By default by the suffix, or else midrun.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what is there.")]
PinnedStep = Annotated[int | None, typer.Argument(help="Which step, if the path is a run.")]
Rename = Annotated[
    list[str] | None, typer.Option(metavar="OLD=NEW", help="Patterns, as in 'model/a.*=b.*'. May be repeated.")
]


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: say(str(message), error=True)
    try:
        try:
            app(prog_name="midrun")
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (CheckpointError, OSError, TypeError, ValueError) as error:
        message = "\n".join([str(error), *getattr(error, "__notes__", ())])
        message = re.sub(r"\b(overwrite=True|(select|from_last)=)", _as_option, message)
        say(f"midrun: {message}", error=True)
        if "--json" in sys.argv:
            output.as_json({"error": message})
        sys.exit(1 if isinstance(error, CorruptCheckpoint) else 2)


def _as_option(keyword: re.Match[str]) -> str:
    return f"--{keyword[0].partition('=')[0].replace('_', '-')}"


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"midrun {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


@app.command()
def ls(run: RunPath, json: Json = False) -> None:
    """List a run's steps, with their sizes, times and metrics; then each branch that it has left."""
    entries = runs.listing(folder_at(run))
    output.as_json(entries) if json else _steps(entries)


@app.command()
def show(
    path: SourcePath,
    step: Step = None,
    select: Select = None,
    stats: Annotated[
        bool, typer.Option("--stats", help="Read the arrays, for their range and any NaN or infinity.")
    ] = False,
    json: Json = False,
) -> None:
    """Show a checkpoint's leaves, with their shapes, dtypes and sizes."""
    source = _open(path, step, select, None)
    listed, total = inspection.leaves(source), source.total_size()
    leaves = {name: inspection.describe(source, leaf) for name, leaf in listed.items()}
    with progress_bar("Reading", total=total) as bar:
        for name, leaf in listed.items() if stats else ():
            leaves[name] |= inspection.statistics(source, name, leaf, bar.advance) if type(leaf) is int else {}
    head = {"path": str(source.folder), "format": source.format, "step": source.step, "bytes": total}
    labels = {"metadata": dict(source.metadata), "metrics": source.current_metrics()}
    if json:
        output.as_json(head | labels | {"leaves": leaves})
        return
    say(f"{source.folder}: {source.format}, {len(leaves)} leaves, {size(total)}")
    for label, entries in labels.items():
        output.rows([], [[f"{label}:", key, short(value)] for key, value in entries.items()])
    output.rows(
        [],
        [
            [name, _spelled(leaf), size(leaf["bytes"]) if "bytes" in leaf else "", _range(leaf)]
            for name, leaf in leaves.items()
        ],
    )


@app.command()
def verify(
    path: SourcePath,
    step: Annotated[int | None, typer.Option(help="Only this step of a run.")] = None,
    json: Json = False,
) -> None:
    """Read every byte of a checkpoint, or of each step of a run, and check it."""
    folder = folder_at(path)
    entries = runs.listing(folder) if step is None and runs.is_run(folder) else []
    results: list[dict[str, Any]] = []
    for place in [entry["path"] for entry in entries if entry["status"] != "abandoned"] or [path]:
        try:
            source = open_source(place, step)
            with progress_bar("Verifying", total=source.total_size()) as bar:
                checksums = inspection.verify(source, bar.advance)
            results.append({"path": str(source.folder), "ok": True, "checksums": checksums})
        except (CorruptCheckpoint, DanglingLink, OutsideLink) as error:
            if not entries and not isinstance(error, CorruptCheckpoint):
                raise
            results.append({"path": place, "ok": False, "problem": str(error)})
        except Vanished:  # pruned by the run's writer
            continue
        if not json:
            last = results[-1]
            say(
                last.get("problem")
                or f"{last['path']}: {'ok' if last['checksums'] else 'can be read; midrun has no checksums for it'}"
            )
    if json:
        output.as_json(results)
    raise typer.Exit(not all(result["ok"] for result in results))


@app.command()
def diff(
    first: SourcePath,
    second: SourcePath,
    select: Select = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Rename leaves of the first. May be repeated.")
    ] = None,
    json: Json = False,
) -> None:
    """Name the leaves in which two checkpoints differ, and by how much. --select goes by the names after --rename."""
    a, b = _open(first, None, None, rename), _open(second, None, None, None)
    a, b = (Surgery(select or None).apply(each).source for each in (a, b))
    for source in (a, b):
        converting.warn_of_ranks(source)
    with progress_bar("Comparing", total=a.total_size()) as bar:
        found = list(inspection.differences(a, b, bar.advance))
    count = len(inspection.leaves(a) | inspection.leaves(b))
    if json:
        output.as_json({"leaves": count, "differences": found})
    else:
        output.rows([], [[each["name"], _difference(each)] for each in found])
        say(f"{len(found)} of {count} leaves differ." if found else f"All {count} leaves are the same.")
    raise typer.Exit(bool(found))


@app.command()
def convert(
    source: SourcePath,
    destination: Destination,
    to: Format = None,
    step: Step = None,
    select: Select = None,
    rename: Rename = None,
    dtype: Annotated[str | None, typer.Option(help="Round float arrays to this, such as bfloat16.")] = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Write a checkpoint in another format."""
    conversion = converting.Conversion(open_source(source, step), Surgery(select or None, _renames(rename)), dtype)
    count, total = len(inspection.leaves(conversion.source)), conversion.source.total_size()
    with progress_bar("Converting") as bar:
        conversion.write(destination, to, overwrite, bar)
    if conversion.picked:
        count, total = len(conversion.picked), sum(conversion.picked)
    if json:
        output.as_json({"path": destination, "leaves": count, "bytes": total})
    else:
        say(f"Wrote {count} leaves, {size(total)}, to {destination}.")


@app.command()
def average(
    sources: Annotated[list[str], typer.Argument(help="Checkpoints of any format, such as runs/gpt/step-*.")],
    destination: Destination,
    select: Select = None,
    weight: Annotated[
        list[float] | None, typer.Option(help="Give it once for each source, in order. By default all are equal.")
    ] = None,
    from_last: Annotated[
        list[str] | None, typer.Option(help="Take the leaves that match from the last source. May be repeated.")
    ] = None,
    to: Format = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Write the mean of several checkpoints."""
    if len(sources) < 2:
        raise ValueError("Give two or more checkpoints and then a destination, as in: midrun average RUN/step-* mean")
    options: dict[str, Any] = {"select": select or None, "weights": weight or None, "from_last": from_last or ()}
    averaging.average(sources, destination, to=to, overwrite=overwrite, **options)
    if json:
        output.as_json({"path": destination, "sources": sources})
    else:
        say(f"Wrote the mean of {len(sources)} checkpoints to {destination}.")


@app.command()
def pin(path: RunPath, step: PinnedStep = None, json: Json = False) -> None:
    """Keep a step, whole, whatever the keep rules say."""
    (checkpoint := _one_step(path, step)).pin()
    output.as_json({"path": checkpoint.path, "pinned": True}) if json else say(f"Pinned {checkpoint.path}.")


@app.command()
def unpin(path: RunPath, step: PinnedStep = None, json: Json = False) -> None:
    """Leave a pinned step to the keep rules again."""
    (checkpoint := _one_step(path, step)).unpin()
    output.as_json({"path": checkpoint.path, "pinned": False}) if json else say(f"Unpinned {checkpoint.path}.")


@app.command()
def rollback(
    run: RunPath, step: Annotated[int, typer.Argument(help="The step to go on from.")], json: Json = False
) -> None:
    """Make a stopped run go on from an earlier step. That is verified and pinned, and the later ones are set aside."""
    with progress_bar("Verifying") as bar:
        abandoned = runs.rollback(folder_at(run), step, bar)
    if json:
        output.as_json({"step": step, "abandoned": abandoned})
    else:
        say(f"{run} will resume from step {step}. Set aside {len(abandoned)} later steps.")


@app.command()
def prune(
    run: RunPath,
    keep: Annotated[int | None, typer.Option(help="Keep this many of the newest steps.")] = None,
    keep_every: Annotated[int | None, typer.Option(help="Keep each multiple of this.")] = None,
    keep_best: Annotated[
        tuple[str, str, int] | None, typer.Option(metavar="METRIC min|max COUNT", help="Keep the best steps.")
    ] = None,
    abandoned: Annotated[
        bool, typer.Option("--abandoned", help="Delete the steps that going back has set aside.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    json: Json = False,
) -> None:
    """Delete the steps that no rule, pin or follower keeps. The newest stays, and is verified first."""
    folder, retention = folder_at(run), Retention(keep, keep_every, keep_best)
    if not retention.active and not abandoned:
        raise ValueError("Say what to keep, with --keep, --keep-every or --keep-best; or pass --abandoned.")
    with progress_bar("Verifying the newest step") as bar:
        entries = runs.prune(folder, retention, abandoned=abandoned, dry_run=dry_run, progress=bar)
    if json:
        output.as_json({"dry_run": dry_run, "deleted": entries})
    else:
        _steps(entries)
        freed = size(sum(each["bytes"] or 0 for each in entries))
        say(f"{'Would delete' if dry_run else 'Deleted'} {len(entries)} steps, {freed}.")


@app.command()
def check(
    command: Annotated[list[str], typer.Argument(help="After --, how to run the script: python train.py ...")],
    steps: Annotated[int, typer.Option(min=3, help="Stop after this many calls of save.")] = 12,
    ignore: Annotated[
        list[str] | None, typer.Option(help="Leaves that may differ, such as a timer. May be repeated.")
    ] = None,
    scratch: Annotated[
        Path | None, typer.Option(help="Where its checkpoints go; by default the temporary folder.")
    ] = None,
    json: Json = False,
) -> None:
    """Run a script straight through, then killed and resumed twice, and compare what it saves."""
    with tempfile.TemporaryDirectory(prefix="midrun-check-", dir=scratch, ignore_cleanup_errors=True) as folder:
        checker = ResumeCheck(
            command, Path(folder).resolve(), _patterns.matcher(ignore or ()), lambda line: say(line, error=True)
        )
        verdict = checker.run(steps)
    if json:
        output.as_json(dataclasses.asdict(verdict))
    else:
        more = [f"  and {len(verdict.leaves) - 12} more"] * (len(verdict.leaves) > 12)
        say(
            "\n".join(
                [verdict.message, *(f"  {output.text(name)}" for name in verdict.leaves[:12]), *more, *verdict.hints]
            )
        )
    raise typer.Exit(verdict.verdict != EXACT)


def _open(path: str, step: int | None, select: list[str] | None, rename: list[str] | None) -> Source:
    return Surgery(select or None, _renames(rename)).apply(open_source(path, step)).source


def _one_step(path: str, step: int | None) -> Checkpoint:
    if step is None and runs.is_run(folder_at(path)):
        raise ValueError(f"{path} is a run. Give a step after it, or pass a step's folder.")
    return Checkpoint(open_source(path, step))


def _renames(given: list[str] | None) -> dict[str, str | None]:
    if odd := [each for each in given or () if "=" not in each]:
        raise ValueError(f"--rename takes OLD=NEW, as in 'model/a.*=b.*'; got {odd[0]!r}.")
    return {old: new for old, _, new in (each.partition("=") for each in given or ())}


def _steps(entries: list[dict[str, Any]]) -> None:
    body = [
        [
            "" if entry["step"] is None else entry["step"],
            "" if entry["bytes"] is None else size(entry["bytes"]),
            "" if entry["time"] is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry["time"])),
            "  ".join([*_remarks(entry), *(f"{k}={short(v)}" for k, v in entry["metrics"].items())]),
        ]
        for entry in entries
    ]
    output.rows(["step", "size", "saved", "metrics"] if body else [], body)


def _remarks(entry: dict[str, Any]) -> list[str]:
    remarks = [entry["status"]] * (entry["status"] != "ok")
    if entry["branch"] is not None:
        remarks[0] += f" (branch {entry['branch']}, left for step {entry['went_back_to']})"
    return remarks + [word.replace("_", " ") for word in ("pinned", "slim", "diverged", "last_finite") if entry[word]]


def _spelled(leaf: dict[str, Any]) -> str:
    return dtypes.describe(leaf["dtype"], leaf["shape"]) if "dtype" in leaf else short(leaf["value"])


def _range(leaf: dict[str, Any]) -> str:
    counts = [f"{leaf[key]} {word}" for key, word in (("nan", "NaN"), ("inf", "infinite")) if leaf.get(key)]
    return ", ".join([f"{short(leaf.get('min'))} to {short(leaf.get('max'))}"] * (leaf.get("min") is not None) + counts)


def _difference(found: dict[str, Any]) -> str:
    if "first" not in found:
        return str(found["kind"])
    parts = [] if found["kind"] == "elements" else [f"{_spelled(found['first'])} and {_spelled(found['second'])}"]
    if found.get("elements"):
        relative = "" if found["relative"] is None else f", {found['relative']:.3g} of the norm"
        parts.append(f"{found['elements']} elements differ, by up to {found['largest']:.3g}{relative}")
    return "; ".join(parts)
