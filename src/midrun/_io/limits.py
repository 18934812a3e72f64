"""How much a checkpoint may ask of its reader. A save is held to the same, so that what it writes can be read."""

import numpy as np

from midrun._errors import CheckpointError

BYTES = 1 << 30  # of a manifest or an index
VALUES = 50_000_000  # in one of those; an array takes about ten
DEPTH = 200  # of its brackets; a container takes two, or at most three
AXES = 64

# Arrays that the reader has no target for may take this much, or this many times the size of their files.
ALLOWANCE = 32 << 20
EXPANSION = 1100  # a little more than deflate's best
ZSTD_EXPANSION = 33_000  # and than zstd's; fresh optimizer state does shrink 15,000 times

_OTHERS = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def check_size(size: int, what: str) -> None:
    if size > BYTES:
        raise _beyond(what, f"has {size:,} bytes", BYTES, "Keep long lists in arrays.")


def check_json(data: bytes, what: str) -> None:
    """Without parsing it."""
    check_size(len(data), what)
    if len(data) > VALUES and (count := data.count(b",")) > VALUES:
        raise _beyond(what, f"has {count:,} values", VALUES, "Keep long lists in arrays, and join small arrays.")
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(data.translate(_STEPS, _OTHERS).replace(b'""', b"").split(b'"')[::2])
    if (depth := np.frombuffer(outside_strings, np.int8).cumsum(dtype=np.int32).max(initial=0)) > DEPTH:
        raise _beyond(what, f"has {depth} levels of brackets", DEPTH, "Nest containers at most 64 deep.")


def _beyond(what: str, finding: str, limit: int, advice: str) -> CheckpointError:
    # No damage, so it must cause no fallback.
    return CheckpointError(f"{what} {finding}, and midrun's limit is {limit:,}. {advice}")


def too_large(where: object, stored: int, total: int) -> CheckpointError:
    return CheckpointError(
        f"{where} has {stored:,} bytes, and would load as {total:,}. If you trust it, give load a target."
    )
