"""Copying one rank's files of a checkpoint from a disk to another folder, under another token, verified on the way."""

from collections.abc import Callable, Iterator
from contextlib import closing

from msgspec import structs

from midrun import _threads
from midrun._array import dtypes, memory
from midrun._io.formats.native import checksums, manifest
from midrun._io.formats.native.index import PackIndex
from midrun._io.formats.native.manifest import Pack
from midrun._io.storage import Folder
from midrun._io.storage.folder import Upload

_CHUNK = 4 << 20


def copy_rank(
    source: PackIndex, target: Folder, token: str, share: Callable[[Pack, str], bool]
) -> tuple[str, list[Pack], int]:
    """`share` may put a pack there under the given name from elsewhere.

    Returns the new index's checksum, its packs, and how many bytes were copied.
    """
    rank, index = source.rank, source.of_rank(source.rank)
    packs = [structs.replace(pack, file=manifest.pack_file(token, rank, n)) for n, pack in enumerate(index.packs)]
    shared = _threads.each(lambda pack: share(pack, pack.file), packs, target.requests)
    uploads = [
        _upload(source, old, new.file) for old, new, done in zip(index.packs, packs, shared, strict=True) if not done
    ]
    target.write_all(uploads)
    target.write(manifest.index_file(token, rank), data := manifest.encode_index(structs.replace(index, packs=packs)))
    target.sync()
    return checksums.digest(data), packs, sum(upload.size for upload in uploads)


def _upload(source: PackIndex, pack: Pack, name: str) -> Upload:
    source.check_file(pack, "arrays")
    sizes = [stop - start for start, stop in zip(pack.offsets, [*pack.offsets[1:], pack.size], strict=False)]
    itemsizes = [dtypes.itemsize(source.info(array).dtype) for array in pack.arrays]

    def chunks(scratch: memory.Scratch) -> Iterator[tuple[int, int, memoryview]]:
        pieces = [(pack.header_size, pack.header_size), *zip(sizes, itemsizes, strict=True)]
        hasher = checksums.PieceHasher(pieces, source.manifest.block)
        try:
            with closing(source.folder.reader(pack.file)) as reader:
                for start in range(0, pack.size, _CHUNK):
                    hasher.feed(data := reader.read(start, min(start + _CHUNK, pack.size), scratch))
                    yield start, len(data), scratch.get(len(data))  # the same memory, with its padding
        except (EOFError, OSError) as error:  # the target's own errors are not raised in here
            raise source.damaged(f"{pack.file} cannot be read: {error!r}") from None
        if hasher.result() != [pack.header_checksum, *pack.checksums]:
            raise source.damaged(f"{pack.file} fails its checksums")

    return Upload(name, pack.size, chunks, steady=False)
