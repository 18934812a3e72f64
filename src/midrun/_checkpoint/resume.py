"""Restoring a step of a run, on every process alike."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from midrun._checkpoint import request
from midrun._checkpoint.collector import collector_paused
from midrun._checkpoint.run import folder_checks
from midrun._checkpoint.run.steps import STEP_NAMES, Run
from midrun._distributed.collective import Collective
from midrun._errors import CheckpointError, CorruptCheckpoint, Damaged, Slimmed, StorageError, warn
from midrun._introspect import global_rng
from midrun._io import names, tree
from midrun._io.formats.native import checksums
from midrun._io.formats.native.index import PackIndex
from midrun._io.formats.native.manifest import MANIFEST
from midrun._io.formats.native.source import NativeSource, open_native
from midrun._io.source import Source
from midrun._io.storage import Folder
from midrun._io.tree import Branch, Value
from midrun._state import adapters, nodes, stages, world_size
from midrun._state.flatten import flatten
from midrun._state.restore import Matching, Restore, read_tree
from midrun._state.tracking.resumption import Resumption
from midrun._state.tracking.tracker import Tracker
from midrun._state.world_size import RankInfo

T = TypeVar("T")
Lend = Callable[[PackIndex], None] | None  # gives a step local copies of its packs to read


def survey(
    run: Run, asked: request.Request, in_use: list[str], has_start: bool, wanted: list[int | None]
) -> tuple[list[int], list[str]]:
    """On rank 0: the run's steps, and the parts of the request that an earlier start has fulfilled.

    `wanted` is the step that each rank asks for, and `in_use` has the folders of this process's Checkpointers.
    """
    if len(set(wanted)) > 1:
        raise CheckpointError(f"The processes ask to resume different steps: {set(wanted)}. Pass the same to each.")
    folder_checks.check_is_run(run.folder)
    steps = run.up_to_newest()
    done = request.fulfilled(run, steps, asked)
    if wanted[0] is not None and "step" not in done and (steps or not has_start):
        run.require(wanted[0], steps)
    # A Trainer's folder has other files by design, and its own code looks for the stock trainer's checkpoints.
    if not steps and run.step_names() is STEP_NAMES:
        folder_checks.check_empty(run.folder, in_use, warns=not has_start)
    for empty in [] if steps else run.empty_steps():
        warn(
            f"starting from step 0, though {empty} exists. It is empty: "
            "its save was killed at once, or its files were deleted."
        )
    return steps, done


def describe(run: Run, step: int | None, seconds: float, passed_over: list[str]) -> str:
    if step is None:
        return f"{run.folder} has no steps; starting from step 0"
    return f"resumed {run.folder} from step {step} in {seconds:.2f} s" + (
        f", passing over {', '.join(passed_over)}" if passed_over else ""
    )


def restore_newest(
    collective: Collective, run: Run, steps: list[int], state: T, matching: Matching, tracker: Tracker, lend: Lend
) -> tuple[T, int, list[str]]:
    """Also returns the step, and a few words for each that was passed over."""
    damage, slimmed, passed_over = list[Damaged](), list[Slimmed](), list[str]()
    finding = ""
    for step in reversed(steps):
        if passed_over and not collective.on_rank_0(partial(run.is_step, step), bool):
            continue
        if finding:
            warn(f"passing over a damaged step, and trying step {step}. {finding}")
        try:
            restored = restore_step(collective, run.at(step), step, state, matching, tracker, lend)
            if slimmed:
                warn(f"resuming from step {step}, since the later steps are slimmed{' or damaged' * bool(damage)}.")
            return restored, step, passed_over
        except Slimmed as error:
            finding = ""
            slimmed.append(error.with_traceback(None))
            passed_over.append(f"step {step} (slimmed)")
        except Damaged as error:
            finding = error.finding
            damage.append(error.with_traceback(None))
            passed_over.append(f"step {step} (damaged)")
        except CheckpointError as error:
            if any(earlier.partly_restored for earlier in damage):
                error.add_note("A damaged later step was tried first, so the target is partly restored.")
            raise
    if not damage:
        raise slimmed[0]
    outcome = "The target is partly restored. " if any(error.partly_restored for error in damage) else ""
    raise CorruptCheckpoint(
        "\n".join(
            [
                f"Every step of {run.folder} is {'slimmed or ' * bool(slimmed)}damaged.",
                *(f"  {error.finding}" for error in damage),
            ]
        )
        + f"\n{outcome}Bring back a copy of the run, or move the folder away to start from scratch."
    )


def restore_step(
    collective: Collective, folder: Folder, step: int, state: T, matching: Matching, tracker: Tracker, lend: Lend = None
) -> T:
    source = _open_step(collective, folder, step, lend)
    has_copies = lend is not None and collective.gather_broadcast(lambda: bool(source.index.copies), any, (bool, bool))
    try:
        return restore_source(collective, source, lambda: step, state, matching, tracker)
    except (Damaged, StorageError) as error:
        if not has_copies:
            raise
        warn(f"reading step {step} again, without its local copies. {getattr(error, 'finding', error)}")
    return restore_step(collective, folder, step, state, matching, tracker)


def restore_source(
    collective: Collective, source: Source, step: Callable[[], int], state: T, matching: Matching, tracker: Tracker
) -> T:
    """`step` is asked once the state has been matched."""
    random = tree.find(source.internal, "random")
    rng_states: dict[str, Any] = collective.on_all_ranks(
        lambda: {} if random is None else read_tree(source, random, f"{names.INTERNAL}/random")
    )
    if source.world_size == 1 < collective.size and not source.is_foreign:
        source = _with_per_rank_rngs(collective, source, state)
    seeds = _fresh_seeds(collective, source) if rng_states and source.world_size != collective.size else {}
    ranks, resumption = RankInfo(collective.rank, collective.size), Resumption(tracker, source, step, collective.size)
    with collector_paused():
        restored: T = Restore(source, matching, ranks, collective, resumption).into(state)
    # Last, since the objects' own loading code may draw numbers.
    devices = tree.find(source.internal, "devices")
    then = [str(each) for each in devices.value] if type(devices) is Value and type(devices.value) is list else None
    global_rng.set_rng_states(global_rng.move_rng_states(rng_states, then))
    global_rng.seed_rngs(seeds)
    tracker.on_resumed(restored)
    world_size.announce(source, collective.size, ["the global random generators are derived afresh"] * bool(seeds))
    return restored


def _open_step(collective: Collective, folder: Folder, step: int, lend: Lend) -> NativeSource:
    opened: list[Any] = []
    is_there = collective.size > 1 and collective.on_rank_0(lambda: folder.has(MANIFEST), bool)

    def open_here() -> str:
        if collective.rank and is_there:
            folder.await_shared(MANIFEST)
        source = open_native(folder, collective.rank, collective.size)
        if source.step not in (step, None):
            raise CheckpointError(
                f"{folder} holds step {source.step}. Give the folder its own name back; "
                "to start a new run from this checkpoint, pass it as start_from=."
            )
        if patterns := source.index.manifest.slim:
            raise Slimmed(
                f"{folder} has been slimmed to {', '.join(patterns)}, so the run cannot be resumed from it. "
                "Resume from a whole step, which `midrun ls` shows, or start a new run from it with start_from=."
            )
        if lend is not None:
            lend(source.index)
        opened.append(stages.for_world_size(source, collective.size))
        return source.index.manifest.token

    collective.gather_broadcast(open_here, lambda tokens: _check_same(folder, tokens), (str, None))
    return opened[0]  # type: ignore[no-any-return]


def _with_per_rank_rngs(collective: Collective, source: Source, state: Any) -> Source:
    """A save by one process could not show which RNGs are per-rank, but the way that they are seeded now does."""
    differ = collective.gather_broadcast(lambda: _rng_digests(state), _differing, (dict[str, str], list[str]))
    saved = Branch("dict", {names.INTERNAL: source.internal or 0} | getattr(source.tree, "items", {}))
    return source.replace(
        per_rank=(*source.per_rank, *(name for name in differ if tree.descend(saved, name) is not None))
    )


def _rng_digests(state: Any) -> dict[str, str]:
    """For each RNG in the state, and each global one."""
    walker, everywhere = adapters.walker(), global_rng.get_rng_states().items()
    found = [*nodes.rngs(walker.walk(state, "restored"))]
    found += [(f"{names.INTERNAL}/random/{name}", walker.walk(value, "saved")) for name, value in everywhere]
    digests = {}
    for name, node in found:
        snapshot = flatten(node, alone=True).snapshot
        leaves = [snapshot.checksums(leaf) if type(leaf) is int else leaf for _, leaf in tree.leaves(snapshot.tree)]
        digests[name] = checksums.digest(repr(leaves).encode())
    return digests


def _check_same(folder: Folder, tokens: list[str]) -> None:
    if other := next((rank for rank, token in enumerate(tokens) if token != tokens[0]), 0):
        raise CheckpointError(
            f"Process {other} sees another checkpoint than process 0 does in {folder}; nothing was changed. "
            "Give every process the same path, on storage that they all share."
        )


def _fresh_seeds(collective: Collective, source: Source) -> dict[str, int]:
    """For each global RNG that differs between ranks; those that were kept equal stay so."""
    assert source.internal is not None
    saved, prefix = tree.descend(source.internal, "random"), f"{names.INTERNAL}/random"
    assert type(saved) is Branch
    per_rank = {
        rng
        for rng in saved.items
        if any(f"{name}/".startswith(f"{prefix}/{rng}/") or name == prefix for name in source.per_rank)
    }
    return {
        name: world_size.seed(source, saved.items[name], name, collective.rank, collective.size) for name in per_rank
    }


def _differing(digests: list[dict[str, str]]) -> list[str]:
    return [name for name, first in digests[0].items() if any(each.get(name) != first for each in digests)]
