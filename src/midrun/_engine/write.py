"""Writing a snapshot: its packs, its index and, to commit them, the manifest."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec

from midrun._engine import threads
from midrun._engine.commit import Draft
from midrun._engine.snapshot import CHUNK, PackPlan, Snapshot
from midrun._format import boxes, checksums, manifest, pack
from midrun._format.manifest import Index, Layout, Manifest, Pack
from midrun._storage import Folder, memory
from midrun._storage.files import OPEN_FILES, FileWriter

_THREADS = 8


def write(
    draft: Draft,
    snapshot: Snapshot,
    *,
    replace: bool,
    step: int | None = None,
    metadata: Any = None,
    metrics: Any = None,
) -> None:
    """Write a whole checkpoint from one process. `metadata` and `metrics` come encoded."""
    with draft:
        index = Index(write_packs(draft.folder, draft.token, 0, snapshot.packs))
        checksum = write_index(draft.folder, draft.token, 0, index)
        arrays, layouts = list(snapshot.arrays), {Layout((), (0,)): 0}
        for number, cuts in snapshot.grids.items():
            layout = layouts.setdefault(Layout(cuts, (0,) * boxes.cell_count(cuts)), len(layouts))
            arrays[number] = msgspec.structs.replace(arrays[number], layout=layout)
        record = Manifest(
            token=draft.token,
            time=time.time(),
            step=step,
            metadata=metadata,
            metrics=metrics,
            block=checksums.BLOCK,
            tree=snapshot.tree,
            own=snapshot.own,
            arrays=arrays,
            layouts=list(layouts),
            indexes=[checksum],
        )
        draft.commit(manifest.encode_manifest(record), replace=replace)


def write_index(folder: Folder, token: str, process: int, index: Index) -> str:
    data = manifest.encode_index(index)
    folder.write(manifest.index_file(token, process), data)
    return checksums.digest(data)


def write_packs(folder: Folder, token: str, process: int, plans: list[PackPlan]) -> list[Pack]:
    named = [(manifest.pack_file(token, process, number), plan) for number, plan in enumerate(plans)]
    written: list[Pack] = []
    for first in range(0, len(named), OPEN_FILES):
        group = named[first : first + OPEN_FILES]
        writers: list[FileWriter] = []
        try:
            size = sum(plan.size for _, plan in group)
            threads.run(_jobs(folder, group, writers, written), min(_THREADS, 1 + size // CHUNK))
            # Only now: a sync flushes the whole device, and holds up every write behind it.
            for writer in writers:
                writer.finish()
        finally:
            for writer in writers:
                writer.close()
    return written


def _jobs(
    folder: Folder, group: list[tuple[str, PackPlan]], writers: list[FileWriter], written: list[Pack]
) -> Iterator[threads.Job]:
    """One thread at a time gathers and hashes the next chunk here, while the others wait for the disk."""
    scratch = threads.Scratch()
    for name, plan in group:
        header = pack.header((pack.piece_name(p.name, p.box), p.dtype, p.shape, p.size) for p in plan.pieces)
        writer = folder.writer(name, len(header) + plan.size)
        writers.append(writer)
        aligned = memory.allocate(len(header))
        aligned[:] = header
        yield partial(writer.write, 0, aligned)
        hasher = plan.hasher()
        for start, size, view in plan.chunks(scratch, len(header)):
            hasher.feed(view[:size])
            yield partial(writer.write, len(header) + start, view[: memory.round_up(size)])
        written.append(
            Pack(
                file=name,
                size=len(header) + plan.size,
                header_size=len(header),
                header_checksum=checksums.digest(header),
                arrays=[piece.array for piece in plan.pieces],
                cells=[piece.cell for piece in plan.pieces],
                offsets=[len(header) + offset for offset in plan.offsets],
                checksums=hasher.result(),
            )
        )
