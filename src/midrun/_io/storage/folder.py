"""The one interface to every kind of storage. Failures are `OSError`s."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from midrun._array.memory import Scratch


class Upload(NamedTuple):
    """A large file that is yet to be written."""

    name: str
    size: int
    # Yields (offset, size, memory) in the file's order. The memory is page-aligned, and padded to whole pages.
    chunks: Callable[[Scratch], Iterator[tuple[int, int, memoryview]]]
    steady: bool  # whether chunks stay valid; if not, a thread's next chunk overwrites its last


class S3Address(NamedTuple):
    region: str
    endpoint: str | None  # without the bucket's name; None for Amazon's ordinary one


class RangeReader(Protocol):
    """A file, read from any number of threads. Raises `EOFError` if it ends early."""

    cached: bool  # whether `read_into` is faster than `read`

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview: ...
    def read_into(self, offset: int, target: memoryview) -> None: ...
    def close(self) -> None: ...


class LockHandle(Protocol):
    """The right to write a run."""

    def is_held(self) -> bool: ...
    def release(self) -> None: ...


class Folder(ABC):
    """A folder on a file system, or a prefix in a bucket.

    A file's contents are durable when the call that writes it returns. New, renamed and deleted names are durable after
    `sync`. No file is read through a link that leads out of the folder, and none is written through any link.

    A *marker* is an empty file that stands for a save in progress. `publish` turns it into the manifest, so another
    writer can cancel the save by renaming the marker.
    """

    atomic_markers = True  # whether `publish` is sure to fail once its marker has been renamed
    requests = 1  # how many calls to have in flight, to hide their latency
    retry_seconds = 0.0  # for how long a call may wait out an outage
    batch = 2 << 20  # the most bytes in one read; they are hashed and copied while still in cache
    gap = 16 << 10  # reading over a gap this small is cheaper than a second call

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    def has(self, name: str) -> bool:
        return self.version(name) is not None

    def await_listed(self, name: str) -> bool:
        """For a file that was not found: if the folder lists it, wait until it can be read, and return True.

        A network file system caches failed look-ups; see `network.py`. This writes nothing.
        """
        return False

    def await_shared(self, name: str) -> bool:
        """Whether a file that another host has just made exists, whatever this host has cached.

        If it does, wait until it can be read.
        """
        return self.has(name)

    def list_each(self, folders: Sequence[str]) -> dict[str, Sequence[str]]:
        """The names in each of these folders below this one."""
        return {name: self.child(name).list() for name in folders}

    @abstractmethod
    def child(self, name: str) -> "Folder": ...

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def list(self) -> list[str]:
        """The names of files and folders; none if the folder is not there."""

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def modified(self, name: str) -> float:
        """When the file was last written, in seconds by the storage's own clock."""

    @abstractmethod
    def version(self, name: str) -> object:
        """A token for the file's present version, to pass to `publish`. None if there is no such file."""

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def reader(self, name: str) -> RangeReader: ...

    @abstractmethod
    def write(self, name: str, data: bytes) -> None: ...

    @abstractmethod
    def write_all(self, uploads: Sequence[Upload]) -> None: ...

    @abstractmethod
    def publish(self, marker: str, name: str, data: bytes, replaces: object) -> None:
        """Turn the empty file `marker` into `name`, holding `data`, atomically and durably.

        `replaces` is a `version`. Raises `FileNotFoundError` if the marker is gone, and `FileExistsError` if
        somebody else has published meanwhile.
        """

    @abstractmethod
    def rename(self, marker: str, name: str) -> None:
        """Rename a marker."""

    @abstractmethod
    def copy(self, name: str, target: "Folder") -> None:
        """Copy a file to another folder of the same storage."""

    @abstractmethod
    def share(self, name: str, target: "Folder", new_name: str) -> bool:
        """Copy a file by a hard link, or on the server. Returns False where that cannot be done."""

    @abstractmethod
    def delete(self, *names: str) -> None:
        """Delete files. Those that do not exist are ignored."""

    @abstractmethod
    def lock(self, name: str) -> LockHandle:
        """Become the only writer. If there is another, a file system raises `BlockingIOError`; a bucket takes over."""

    # Only buckets override these.

    def parent_in_bucket(self) -> "Folder | None":
        """The folder above, over the same connection. None for a local folder, or the top of a bucket."""
        return None

    def s3_address(self) -> S3Address | None:
        """Where requests go, for another library that must reach the same bucket. None if this is not in S3."""
        return None

    # Only file systems override these: a bucket has neither real folders nor links.

    def exists(self) -> bool:
        return bool(self.list())

    def is_link(self) -> bool:
        return False

    def followed(self) -> "Folder":
        """If this is a link that leads out of its parent folder, its target. Otherwise this folder."""
        return self

    def check_not_dangling(self) -> None:  # noqa: B027
        """Refuse a path that is, or lies below, a link to nothing."""

    def check_readable(self) -> None:  # noqa: B027
        """Raise if `read` would refuse any file at any depth. Call it before another library opens the folder."""

    def create(self) -> bool:
        """Make the folder and its parents, durably. False if there was nothing to make."""
        return False

    def remove(self) -> None:  # noqa: B027
        """Remove the folder if it is empty or a link."""

    def sync(self) -> None:  # noqa: B027
        pass
