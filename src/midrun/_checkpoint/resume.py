"""Restoring a step of a run, on every process alike."""

from functools import partial
from typing import Any, TypeVar

from midrun._checkpoint.run.steps import Run
from midrun._distributed.collective import Meeting
from midrun._errors import CheckpointError, CorruptCheckpoint, Damaged, warn
from midrun._io import names, tree
from midrun._io.formats.native.manifest import MANIFEST
from midrun._io.formats.native.source import Reader
from midrun._io.tree import Branch, Value
from midrun._state import adapters, restore, world_size
from midrun._state.tracking.resumption import Resumption
from midrun._state.tracking.tracker import Tracker

T = TypeVar("T")


def restore_newest(
    meeting: Meeting, run: Run, steps: list[int], state: T, matching: restore.Matching, tracker: Tracker
) -> tuple[T, int]:
    damage: list[Damaged] = []
    for step in reversed(steps):
        if damage and not meeting.lead(partial(run.is_step, step), bool):
            continue
        if damage:
            warn(f"passing over a damaged step, and trying step {step}. {damage[-1].finding}")
        try:
            return restore(meeting, run, step, state, matching, tracker), step
        except Damaged as error:
            damage.append(error.with_traceback(None))
        except CheckpointError as error:
            if any(earlier.partly_restored for earlier in damage):
                error.add_note("A damaged later step was tried first, so the target is partly restored.")
            raise
    outcome = "The target is partly restored. " if any(error.partly_restored for error in damage) else ""
    raise CorruptCheckpoint(
        "\n".join([f"Every step of {run.folder} is damaged.", *(f"  {error.finding}" for error in damage)])
        + f"\n{outcome}Bring back a copy of the run, or move the folder away to start from scratch."
    )


def restore(meeting: Meeting, run: Run, step: int, state: T, matching: restore.Matching, tracker: Tracker) -> T:
    opened: list[Reader] = []
    is_there = meeting.size > 1 and meeting.lead(lambda: run.at(step).has(MANIFEST), bool)

    def open_step() -> str:
        if meeting.rank and is_there:
            run.at(step).await_shared(MANIFEST)
        opened.append(Reader(run.at(step), meeting.rank, meeting.size))
        if opened[0].manifest.step not in (step, None):
            raise CheckpointError(
                f"{run.at(step)} holds step {opened[0].manifest.step}. Give the folder its own name back; "
                "to start a new count from this checkpoint, use midrun.load."
            )
        return opened[0].manifest.token

    meeting.ask(open_step, lambda tokens: _check_same(run, tokens), (str, None))
    [reader] = opened
    random = tree.find(reader.own, "random")
    generators: dict[str, Any] = meeting.together(
        lambda: {} if random is None else restore.read_tree(reader, random, f"{names.OWN}/random")
    )
    if reader.processes == 1 < meeting.size:
        # One process could not show which generators are per-process, but the way they are seeded now does.
        apart = meeting.ask(lambda: restore.generator_digests(state), _differing, (dict[str, str], list[str]))
        saved = Branch("dict", {names.OWN: reader.own or 0} | getattr(reader.tree, "items", {}))
        reader.per_process += [name for name in apart if world_size.find(saved, name.split("/")) is not None]
    seeds = _fresh_seeds(meeting, reader) if generators and reader.processes != meeting.size else {}
    place = restore.Place(meeting.rank, meeting.size)
    with restore.collector_paused():
        restored: T = restore.restore(
            reader, state, matching, place, meeting, Resumption(tracker, reader, step, meeting.size)
        )
    # Last, since the objects' own loading code may draw numbers.
    devices = tree.find(reader.own, "devices")
    then = [str(each) for each in devices.value] if type(devices) is Value and type(devices.value) is list else None
    adapters.set_generators(adapters.move_generators(generators, then))
    adapters.seed_generators(seeds)
    tracker.on_resumed(restored)
    world_size.announce(reader, meeting.size, ["the global random generators are derived afresh"] * bool(seeds))
    return restored


def _check_same(run: Run, tokens: list[str]) -> None:
    if other := next((rank for rank, token in enumerate(tokens) if token != tokens[0]), 0):
        raise CheckpointError(
            f"Process {other} sees another checkpoint than process 0 does in {run.folder}; nothing was changed. "
            "Give every process the same path, on storage that they all share."
        )


def _fresh_seeds(meeting: Meeting, reader: Reader) -> dict[str, int]:
    """For each global generator that differs between processes; those that were kept equal stay so."""
    assert reader.own is not None
    saved, prefix = world_size.find(reader.own, ["random"]), f"{names.OWN}/random"
    assert type(saved) is Branch
    apart = {
        generator
        for generator in saved.items
        if any(f"{name}/".startswith(f"{prefix}/{generator}/") or name == prefix for name in reader.per_process)
    }
    return {name: world_size.seed(reader, saved.items[name], name, meeting.rank, meeting.size) for name in apart}


def _differing(digests: list[dict[str, str]]) -> list[str]:
    return [name for name, first in digests[0].items() if any(each.get(name) != first for each in digests)]
