"""Copying one local step to the run's folder. It is committed there just as a save is, and under a new token."""

import errno
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from msgspec import UNSET, Struct, structs

from midrun._checkpoint.run import branches
from midrun._checkpoint.run.steps import LOCK_FILE
from midrun._checkpoint.run.writer import RunWriter
from midrun._checkpoint.save import SaveInfo
from midrun._checkpoint.tier.folder import LocalStep, NodeFolder
from midrun._distributed.collective import Collective
from midrun._errors import CheckpointError, CheckpointExists, Damaged, StorageRefusal, Vanished
from midrun._io.formats.native import commit, manifest, transfer
from midrun._io.formats.native.index import PackIndex
from midrun._io.formats.native.manifest import MANIFEST, Pack
from midrun._io.storage import Folder


class _Copied(Struct):
    rank: int
    index_checksum: str
    size: int
    bytes_written: int
    manifest: bytes | None  # of the part of rank 0


def check_is_there(run: Folder) -> None:
    """Of a folder that has been written to. If it is not mounted, it must not be made again in its place."""
    if run.atomic_markers and not run.has(LOCK_FILE) and not branches.among(run.list()):
        raise StorageRefusal(f"{run} is gone", "Bring it back.", errno.ENOENT)


@contextmanager
def refusals(run: Folder) -> Iterator[None]:
    """What the run's folder refuses, as when it has another writer, will not pass with time."""
    try:
        yield
    except CheckpointError as error:
        if isinstance(error, OSError) and not isinstance(error, CheckpointExists):
            raise
        check_is_there(run)
        raise CheckpointExists(str(error)) from error


def upload(collective: Collective, writer: RunWriter, node: NodeFolder, saved: LocalStep, ranks: list[int]) -> SaveInfo:
    """This process copies the parts that these ranks saved. Raises `Damaged` if one of all the parts is."""
    started, to, written = time.monotonic(), writer.destination(saved.step), list[Pack]()
    folder, run = to.draft.folder, writer.order.run.folder

    def begin() -> str:
        check_is_there(run)
        with refusals(run):
            writer.claim()
            to.before_write()
        to.draft.begin()
        return to.draft.token

    def copy(rank: int) -> _Copied:
        if not commit.is_pending(folder, token):
            check_is_there(run)
            raise CheckpointExists(f"{folder} is not the folder that process 0 is saving to. Give all the same path.")
        try:
            source = PackIndex(node.at(saved.step, saved.id, rank), rank)
            source.of_rank(rank)
            data = None if rank else source.folder.read(MANIFEST)
        except (Vanished, OSError) as error:
            raise Damaged(f"The local files of step {saved.step} are gone: {error}") from None
        assert to.sharing is not None
        links = to.sharing.links(to.previous, rank)
        checksum, packs, count = transfer.copy_rank(source, folder, token, lambda pack, name: links(pack, folder, name))
        written.extend(packs)
        return _Copied(rank, checksum, sum(pack.size for pack in packs), count, data)

    def finish(reports: list[list[_Copied]]) -> tuple[dict[str, float], int, int]:
        parts = sorted((part for report in reports for part in report), key=lambda part: part.rank)
        assert to.judge is not None and parts[0].manifest is not None
        head = structs.replace(
            manifest.decode_manifest(parts[0].manifest, str(node.folder)),
            token=token,
            first_token=to.first_token() or UNSET,
            indexes=[part.index_checksum for part in parts],
            nonfinite=to.judge(saved.findings),
        )
        check_is_there(run)
        with refusals(run):
            to.before_commit()
        to.draft.commit(manifest.encode_manifest(head), to.is_being_read)
        sizes = sum(part.size for part in parts), sum(part.bytes_written for part in parts)
        return manifest.decode_metrics(head.metrics), *sizes

    try:
        token = collective.on_rank_0(begin, str)
        metrics, total, new = collective.gather_broadcast(
            partial(list, map(copy, ranks)), finish, (list[_Copied], tuple[dict[str, float], int, int])
        )
    except BaseException:
        to.draft.discard(others_may_write=not collective.all_heard)
        raise
    if to.sharing:
        to.sharing.wrote(written)
    return SaveInfo(saved.step, str(folder), metrics, total, new, saved.stall_seconds, time.monotonic() - started)
