"""How much memory this process can really take: within its container's limit, and beside the machine's other ranks."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE")
# For cgroups v2 and v1: the subfolder, the files with the limit and the usage, and the field of memory.stat that
# counts reclaimable cache.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def for_staging(held: int, root: Path = Path("/")) -> int:
    """How many bytes of staging memory this process may use, given that it has `held` bytes of it already.

    That is three quarters of its share of the free memory. Without /proc, as on macOS, there is no limit.
    """
    counts = (re.match(r"\d+", os.environ.get(name, "")) for name in _LOCAL_RANKS)
    ranks = max(1, next((int(count[0]) for count in counts if count), 1))
    share = min(_free(root), default=sys.maxsize) // ranks
    return (min([share, *_address_space(root)]) + held) * 3 // 4


def _address_space(root: Path) -> Iterator[int]:
    """What `ulimit -v` leaves to this process."""
    with suppress(OSError):
        if limit := _field(root / "proc/self/limits", "Max address space", 0):
            yield max(0, limit - _field(root / "proc/self/status", "VmSize:", 0) * 1024)


def _free(root: Path) -> Iterator[int]:
    """Yield the free bytes under each limit that applies: the machine's, and each cgroup's."""
    with suppress(OSError):
        yield _field(root / "proc/meminfo", "MemAvailable:", sys.maxsize) * 1024
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for home, limit, use, cache in (_CGROUPS[name] for name in controllers.split(",") if name in _CGROUPS):
                # A limit may be on any group above; within a container, only the top one is visible.
                for group in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents):
                    folder = root / "sys/fs/cgroup" / home / group
                    with suppress(OSError, ValueError):
                        free = int((folder / limit).read_text()) - int((folder / use).read_text())
                        yield max(0, free + _field(folder / "memory.stat", cache, 0))


def _field(file: Path, name: str, default: int) -> int:
    found = re.search(rf"^{name}\s+(\d+)", file.read_text(), re.MULTILINE)
    return int(found[1]) if found else default
