"""What stands for a value in another tool's file that only that tool's code could build."""

from typing import Any, NoReturn

from midrun._errors import CheckpointError


class Unreadable:
    """A placeholder, which raises on any use but `repr`. In a saved tree it is the value of a `Value`."""

    __slots__ = ("_cause", "_entry", "_where")

    def __init__(self, where: str, entry: str, cause: str) -> None:
        self._where, self._entry, self._cause = where, entry, cause

    def __repr__(self) -> str:
        return f"<unreadable: {self._cause}>"

    def _fail(self, *_: Any) -> NoReturn:
        raise error_of(self)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else error_of(self)

    __getitem__ = __iter__ = __len__ = __bool__ = __call__ = __index__ = __float__ = __array__ = __eq__ = _fail
    __hash__ = object.__hash__


def cause_of(value: Unreadable) -> str:
    return value._cause


def error_of(value: Unreadable) -> CheckpointError:
    return CheckpointError(
        f"{value._entry or 'The whole'} of {value._where} is {value._cause}, which midrun cannot read, since it never "
        "imports or runs what a file names. If you trust the file, read that entry with the tool that wrote it."
    )
