"""The one interface to every kind of storage. Failures are `OSError`s."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from midrun._array.memory import Scratch


class Upload(NamedTuple):
    """A large file that is yet to be written."""

    name: str
    size: int
    # In order: each chunk's offset and size, and page-aligned memory that starts with it and runs to a page's end.
    chunks: Callable[[Scratch], Iterator[tuple[int, int, memoryview]]]
    steady: bool  # otherwise a chunk's memory is reused when the same thread draws the next


class RangeReader(Protocol):
    """A file, read from any number of threads. Raises `EOFError` if it ends early."""

    cached: bool  # whether `read_into` is the faster way

    def read(self, start: int, stop: int, scratch: Scratch) -> memoryview: ...
    def read_into(self, offset: int, target: memoryview) -> None: ...
    def close(self) -> None: ...


class LockHandle(Protocol):
    """The right to write a run."""

    def is_held(self) -> bool: ...
    def release(self) -> None: ...


class Folder(ABC):
    """File contents are durable when a call returns; new, renamed and deleted names after `sync`.

    No file is read through a link that leads out of the folder, and none is written through any link.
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
        """After a miss: whether the name is listed after all, and can now be read. Writes nothing."""
        return False

    def await_shared(self, name: str) -> bool:
        """Whether a file that another host has just made is here, however this host caches. If so it can be read."""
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
    def version(self, name: str) -> object:
        """What `publish` needs to replace the file; None if there is no such file."""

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
        """Of an empty file."""

    @abstractmethod
    def copy(self, name: str, target: "Folder") -> None:
        """To another folder of the same storage."""

    @abstractmethod
    def share(self, name: str, target: "Folder", new_name: str) -> bool:
        """The same with no bytes passing through this process; False where that cannot be done."""

    @abstractmethod
    def delete(self, *names: str) -> None:
        """Names that are not there are fine."""

    @abstractmethod
    def lock(self, name: str) -> LockHandle:
        """Either raises `BlockingIOError` if another writer is alive, or takes the lock from it."""

    # Only a file system has folders as things of their own.

    def exists(self) -> bool:
        return bool(self.list())

    def is_link(self) -> bool:
        return False

    def followed(self) -> "Folder":
        """Where this path leads, if it is a link that reading from the folder above would refuse."""
        return self

    def check_not_dangling(self) -> None:  # noqa: B027
        """Refuse a path that is, or lies below, a link to nothing."""

    def check_readable(self) -> None:  # noqa: B027
        """Refuse, at any depth, the files that `read` would. For those that another library will open."""

    def create(self) -> bool:
        """Make the folder and its parents, durably. False if there was nothing to make."""
        return False

    def remove(self) -> None:  # noqa: B027
        """Remove the folder if it is empty or a link."""

    def sync(self) -> None:  # noqa: B027
        pass
