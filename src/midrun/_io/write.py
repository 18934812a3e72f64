"""Writing one rank's part of a checkpoint: its packs, and then the index that says what is in them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from midrun import _threads
from midrun._array import memory
from midrun._io.formats.native import checksums, manifest
from midrun._io.formats.native.manifest import Index, Pack
from midrun._io.plan_read import Advance
from midrun._io.planner import LocalPlan
from midrun._io.sharing import Link
from midrun._io.snapshot import PackPlan
from midrun._io.storage import Folder
from midrun._io.storage.folder import Upload


class Written(NamedTuple):
    """What a rank tells rank 0 once its files are durable."""

    index_checksum: str
    bytes: int  # of its packs
    bytes_written: int  # less than that if some are shared with the step before
    exported: dict[str, str]  # by the key of each exported array, its pack


def write_rank(
    folder: Folder,
    token: str,
    rank: int,
    plan: LocalPlan,
    packs: Sequence[tuple[PackPlan, Link | None]],
    on_arrays_read: Callable[[], None] = lambda: None,
    advance: Advance = lambda count: None,
) -> tuple[Written, list[Pack]]:
    """`packs` are the plan's, each with a link to an earlier step's file if that has the same bytes.

    Packs that are read from live arrays go first, since training waits for `on_arrays_read`.
    """
    uploads = [_upload(manifest.pack_file(token, rank, n), pack, advance) for n, (pack, _) in enumerate(packs)]

    def is_shared(number: int) -> bool:
        (_, link), (upload, _) = packs[number], uploads[number]
        return link is not None and link(folder, upload.name)

    shared = _threads.each(is_shared, range(len(packs)), folder.requests)
    left = [
        (pack.is_live, upload) for (pack, _), (upload, _), done in zip(packs, uploads, shared, strict=True) if not done
    ]
    folder.write_all([upload for is_live, upload in left if is_live])
    on_arrays_read()
    folder.write_all([upload for is_live, upload in left if not is_live])

    records = [record for _, record in uploads]
    index = manifest.encode_index(Index(records, plan.per_rank_nodes, plan.per_rank_arrays))
    folder.write(manifest.index_file(token, rank), index)
    if rank:  # rank 0 syncs as it commits
        folder.sync()
    sizes = sum(record.size for record in records), sum(upload.size for _, upload in left)
    pieces = ((piece, record) for (pack, _), record in zip(packs, records, strict=True) for piece in pack.pieces)
    exported = {piece.key: record.file for piece, record in pieces if piece.export}
    return Written(checksums.digest(index), *sizes, exported), records


def _upload(name: str, plan: PackPlan, advance: Advance) -> tuple[Upload, Pack]:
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
        for start, size, chunk in plan.hashed_chunks(scratch, partial(setattr, record, "checksums"), len(header)):
            advance(size)
            yield len(header) + start, size, chunk

    return Upload(name, record.size, chunks, steady=plan.image is not None), record
