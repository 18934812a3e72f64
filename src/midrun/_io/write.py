"""Writing a checkpoint: each process its packs and index, and then process 0 the manifest, which commits them."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec import Struct, structs

from midrun import _threads
from midrun._array import memory, slices
from midrun._array.info import ArrayInfo
from midrun._distributed.collective import Meeting
from midrun._errors import CheckpointError
from midrun._io import names, planner
from midrun._io.commit import Draft, is_pending
from midrun._io.formats.native import checksums, manifest
from midrun._io.formats.native.manifest import Index, Layout, Manifest, Pack
from midrun._io.planner import Outline, Part, Plan, Report, Share
from midrun._io.sharing import Link, Sharing
from midrun._io.snapshot import PackPlan, Snapshot
from midrun._io.storage import Folder
from midrun._io.storage.folder import Upload
from midrun._io.tree import Saved


class Label(Struct):
    """`metadata` and `metrics` are encoded."""

    step: int | None = None
    metadata: Any = None
    metrics: Any = None


def write(
    meeting: Meeting,
    draft: Draft,
    snapshot: Snapshot,
    label: Label,
    *,
    before: Callable[[], None] = lambda: None,
    before_commit: Callable[[], None] = lambda: None,
    sharing: Sharing | None = None,
    previous: Folder | None = None,
) -> None:
    """Only process 0's draft and label count, and only it makes the two calls."""
    folder = draft.folder
    arrays, layouts, records = list[ArrayInfo](), list[Layout](), list[Pack]()

    def begin(steps: list[int | None]) -> tuple[str, Outline | None]:
        if other := next((rank for rank, step in enumerate(steps) if step != steps[0]), 0):
            raise CheckpointError(
                f"Process 0 is saving step {steps[0]}, and process {other} step {steps[other]}; nothing was saved. "
                "Call save on every process, with the same step, force and names of metrics."
            )
        before()
        draft.begin()
        return draft.token, planner.outline(snapshot) if meeting.size > 1 else None

    def report() -> Report:
        assert outline is not None
        if not is_pending(folder, token):
            raise CheckpointError(
                f"{folder} is not the folder that process 0 is saving to; nothing was saved. "
                "Give every process the same path, on storage that they all share."
            )
        return planner.report(snapshot, outline)

    def divide(reports: list[Report]) -> tuple[set[str], list[Part]]:
        nonlocal arrays, layouts
        assert outline is not None
        plan = Plan(outline, reports)
        arrays, layouts = plan.arrays, list(plan.layouts)
        return plan.apart, plan.parts

    def store() -> str:
        arranged = sharing.arrange(packs, previous, meeting.rank) if sharing else [(plan, None) for plan in packs]

        def give_back() -> None:
            snapshot.give_back()
            # Or arrays that training has replaced would keep their memory until the commit.
            for plan in [*snapshot.packs, *packs, *(plan for plan, _ in arranged)]:
                if plan.is_live:
                    plan.windows = []

        records.extend(write_packs(folder, token, meeting.rank, arranged, give_back))
        return write_index(folder, token, meeting.rank, structs.replace(own, packs=records))

    def commit(indexes: list[str]) -> None:
        before_commit()
        draft.commit(encode(token, label, roots, arrays, layouts, indexes))

    try:
        token, outline = meeting.ask(lambda: label.step, begin, (int | None, tuple[str, Outline | None]))
        if outline is None:
            packs, roots, own = snapshot.packs, snapshot.roots(), Index([])
            arrays, layouts = _undivided(snapshot)
        else:
            apart, part = meeting.deal(report, divide, (Report, set[str], Part))
            assert part is not None
            share = Share(snapshot, apart, part)
            packs, roots, own = share.packs, share.roots, Index([], share.local, share.arrays)
        meeting.ask(store, commit, (str, None))
    except BaseException:
        draft.discard(others_may_write=not meeting.all_heard)
        raise
    if sharing:
        sharing.wrote(records)


def write_packs(
    folder: Folder,
    token: str,
    process: int,
    arranged: Sequence[tuple[PackPlan, Link | None]],
    give_back: Callable[[], None] = lambda: None,
) -> list[Pack]:
    """Those that are read from live arrays go first, since training waits for them."""
    uploads = [_upload(manifest.pack_file(token, process, n), plan) for n, (plan, _) in enumerate(arranged)]

    def is_shared(number: int) -> bool:
        (_, link), (upload, _) = arranged[number], uploads[number]
        return link is not None and link(folder, upload.name)

    shared = _threads.each(is_shared, range(len(arranged)), folder.requests)
    left = [
        (plan.is_live, upload)
        for (plan, _), (upload, _), done in zip(arranged, uploads, shared, strict=True)
        if not done
    ]
    folder.write_all([upload for live, upload in left if live])
    give_back()
    folder.write_all([upload for live, upload in left if not live])
    return [record for _, record in uploads]


def write_index(folder: Folder, token: str, process: int, index: Index) -> str:
    """Returns its checksum."""
    data = manifest.encode_index(index)
    folder.write(manifest.index_file(token, process), data)
    if process:
        folder.sync()
    return checksums.digest(data)


def encode(
    token: str,
    label: Label,
    roots: dict[str, Saved],
    arrays: list[ArrayInfo],
    layouts: list[Layout],
    indexes: list[str],
) -> bytes:
    record = Manifest(
        token=token,
        time=time.time(),
        **structs.asdict(label),
        block=checksums.BLOCK,
        tree=roots[""],
        own=roots.get(names.OWN),
        arrays=arrays,
        layouts=layouts,
        indexes=indexes,
    )
    return manifest.encode_manifest(record)


def _undivided(snapshot: Snapshot) -> tuple[list[ArrayInfo], list[Layout]]:
    """A process that is alone writes everything, and need not hash it first."""
    arrays, layouts = list(snapshot.arrays), {Layout((), (0,)): 0}
    for number, cuts in snapshot.grids.items():
        layout = layouts.setdefault(Layout(cuts, (0,) * slices.cell_count(cuts)), len(layouts))
        arrays[number] = structs.replace(arrays[number], layout=layout)
    return arrays, list(layouts)


def _upload(name: str, plan: PackPlan) -> tuple[Upload, Pack]:
    """The record gets its checksums when the last chunk has been drawn."""
    header = plan.header()
    record = Pack(
        file=name,
        size=len(header) + plan.size,
        header_size=len(header),
        header_checksum=checksums.digest(header),
        arrays=[piece.array for piece in plan.pieces],
        cells=[piece.cell for piece in plan.pieces],
        offsets=[len(header) + offset for offset in plan.offsets],
        checksums=plan.checksums or [],
    )

    def chunks(scratch: memory.Scratch) -> Iterator[tuple[int, int, memoryview]]:
        aligned = memory.allocate(len(header))
        aligned[:] = header
        yield 0, len(header), aligned
        hasher = plan.hasher()
        for start, size, view in plan.chunks(scratch, len(header)):
            hasher.feed(view[:size])
            yield len(header) + start, size, view
        record.checksums = hasher.result()

    return Upload(name, record.size, chunks, steady=plan.image is not None), record
