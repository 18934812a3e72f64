"""A prefix in S3, Google Cloud Storage or Azure, as a `Folder`, through obstore.

A bucket has no rename and no lock. A commit is a conditional write instead, and the lock is a file with the newest
writer's id in it. `clouds.py` finds the settings and credentials, and `connection.py` retries the requests.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from midrun import _threads
from midrun._array.memory import Scratch
from midrun._errors import StorageRefusal
from midrun._io.storage.connection import Connection
from midrun._io.storage.folder import Folder, LockHandle, RangeReader, S3Address, Upload

_PART = 8 << 20  # bytes in one part of a multipart upload
_MOST_PARTS = 9000  # S3 allows 10,000
_LARGEST_COPY = 5 << 30  # that S3 copies on the server in one request
_FILES = 4  # uploaded at a time

T = TypeVar("T")


class Bucket(Folder):
    atomic_markers = False
    requests, batch, gap = 16, 8 << 20, 1 << 20

    def __init__(self, connection: Connection, root: str, prefix: str) -> None:
        super().__init__(f"{root}/{prefix}".rstrip("/"))
        self._connection, self._root, self._prefix = connection, root, prefix
        self.retry_seconds = connection.timeout

    def child(self, name: str) -> "Bucket":
        return Bucket(self._connection, self._root, self._key(name))

    def parent_in_bucket(self) -> "Bucket | None":
        return Bucket(self._connection, self._root, self._prefix.rpartition("/")[0]) if self._prefix else None

    def s3_address(self) -> S3Address | None:
        return self._connection.cloud.s3_address()

    def is_file(self) -> bool:
        return bool(self._prefix) and Bucket(self._connection, self._root, "").has(self._prefix)

    def list_each(self, folders: Sequence[str]) -> dict[str, Sequence[str]]:
        """Makes one recursive listing, however many folders there are."""
        found: dict[str, list[str]] = defaultdict(list)
        pages = self.request(
            "",
            lambda store: [
                [each["path"] for each in page] for page in store.list(self._prefix or None, chunk_size=1000)
            ],
        )
        for path in (path for page in pages for path in page):
            folder, _, rest = path.removeprefix(self._key("")).partition("/")
            found[folder] += [rest.partition("/")[0]] * bool(rest)
        return {folder: found[folder] for folder in folders}

    def list(self) -> list[str]:
        found = self.request("", lambda store: store.list_with_delimiter(self._prefix or None))
        paths = [*found["common_prefixes"], *(entry["path"] for entry in found["objects"])]
        # A cloud's web console makes an empty object for the folder itself.
        return [path.rpartition("/")[2] for path in paths if path != self._prefix]

    def size(self, name: str) -> int:
        return int(self.request(name, lambda store: store.head(self._key(name)))["size"])

    def modified(self, name: str) -> float:
        return float(self.request(name, lambda store: store.head(self._key(name)))["last_modified"].timestamp())

    def version(self, name: str) -> object:
        with suppress(FileNotFoundError):
            head = self.request(name, lambda store: store.head(self._key(name)))
            return {key: head[key] for key in ("e_tag", "version") if head[key] is not None}
        return None

    def read(self, name: str) -> bytes:
        return bytes(self.request(name, lambda store: store.get(self._key(name)).bytes()))

    def reader(self, name: str) -> RangeReader:
        return _ObjectReader(self, name, self._key(name))

    def write(self, name: str, data: bytes) -> None:
        self.request(name, lambda store: store.put(self._key(name), data, use_multipart=False))

    def write_all(self, uploads: Sequence[Upload]) -> None:
        _threads.each(lambda upload: self._upload(upload, self.requests // min(_FILES, len(uploads))), uploads, _FILES)

    def publish(self, marker: str, name: str, data: bytes, replaces: object) -> None:
        # No request can check the marker and write the file at once, so check it before and after. A writer that
        # cancels this save removes the marker first and reads `name` second, so one of the two sees the other.
        self.size(marker)  # raises if it is gone
        try:
            mode = replaces or "create"
            self.request(name, lambda store: store.put(self._key(name), data, mode=mode, use_multipart=False))
        except FileExistsError:
            # If the server carried out the request but answered with an error, the retry finds our own file.
            if self.read(name) != data:
                raise
        self.size(marker)
        with suppress(OSError):
            self.delete(marker)

    def rename(self, marker: str, name: str) -> None:
        self.size(marker)
        self.write(name, b"")
        self.delete(marker)

    def share(self, name: str, target: Folder, new_name: str) -> bool:
        assert isinstance(target, Bucket)
        with suppress(OSError):
            if self.size(name) <= _LARGEST_COPY:
                self.request(name, lambda store: store.copy(self._key(name), target._key(new_name)))
                return True
        return False

    def copy(self, name: str, target: Folder) -> None:
        assert isinstance(target, Bucket)
        if (size := self.size(name)) <= _LARGEST_COPY:
            self.request(name, lambda store: store.copy(self._key(name), target._key(name)))
            return
        source = self.reader(name)

        def chunks(scratch: Scratch) -> Iterator[tuple[int, int, memoryview]]:
            for start in range(0, size, _PART):
                data = source.read(start, min(start + _PART, size), scratch)
                yield start, len(data), data

        target.write_all([Upload(name, size, chunks, steady=True)])

    def delete(self, *names: str) -> None:
        def one(name: str) -> None:
            with suppress(FileNotFoundError):
                self.request(name, lambda store: store.delete(self._key(name)))

        _threads.each(one, names, self.requests)

    def lock(self, name: str) -> LockHandle:
        return _TakeoverLock(self, name)

    def request(self, name: str, call: Callable[[Any], T], *, multipart: bool = False) -> T:
        """Return `call(store)`, where `store` is obstore's. It is called again after a transient failure."""
        return self._connection.request(f"{self}/{name}".rstrip("/"), call, multipart=multipart)

    def _upload(self, upload: Upload, requests: int) -> None:
        def chunks() -> Iterator[bytes | memoryview]:
            # obstore holds on to each chunk until it is sent, so copy those whose memory is reused.
            return (view[:size] if upload.steady else bytes(view[:size]) for _, size, view in upload.chunks(Scratch()))

        if upload.size <= _PART:
            self.write(upload.name, b"".join(chunks()))
            return
        failures: list[BaseException] = []
        key, stall_log = self._key(upload.name), self._connection.stall_log(f"{self}/{upload.name}")

        def watched_chunks() -> Iterator[bytes | memoryview]:
            try:
                for chunk in chunks():
                    stall_log.note_progress()
                    yield chunk
            except Exception as error:
                failures.append(error)
                raise

        options = {
            "use_multipart": True,
            "chunk_size": max(_PART, upload.size // _MOST_PARTS),
            "max_concurrency": requests,
        }
        try:
            with stall_log:
                self.request(upload.name, lambda store: store.put(key, watched_chunks(), **options), multipart=True)
        finally:
            # obstore takes an error from the chunks for the end of the data, or rewords it. Raise the original.
            if failures:
                raise failures.pop()

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}" if self._prefix else name


class _ObjectReader:
    cached = False

    def __init__(self, bucket: Bucket, name: str, key: str) -> None:
        self._bucket, self._name, self._key = bucket, name, key

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview:
        try:
            data = memoryview(
                self._bucket.request(self._name, lambda store: store.get_range(self._key, start=start, end=stop))
            )
        except StorageRefusal:
            # A range that starts past the end gives no distinct error, so check the size.
            if self._bucket.size(self._name) < stop:
                raise EOFError from None
            raise
        if len(data) < stop - start:
            raise EOFError
        return data

    def read_into(self, offset: int, target: memoryview) -> None:
        target[:] = self.read(offset, offset + len(target), Scratch())

    def close(self) -> None:
        pass


class _TakeoverLock:
    """A bucket cannot tell a dead writer from a live one, so the newest writer takes the lock.

    The earlier one finds out when it next calls `is_held`.
    """

    def __init__(self, bucket: Bucket, name: str) -> None:
        self._bucket, self._name, self._owner = bucket, name, os.urandom(8).hex().encode()
        bucket.write(name, self._owner)

    def is_held(self) -> bool:
        with suppress(FileNotFoundError):
            return self._bucket.read(self._name) == self._owner
        return True

    def release(self) -> None:
        pass
