"""Sending a process's checkpoints to another folder than it asks for. `midrun check` does so with the script's."""

from collections.abc import Callable

# Given an absolute path or a URL, and whether it is to be written: a local folder to use in its place, or None.
REDIRECTS: list[Callable[[str, bool], str | None]] = []


def redirected(path: str, *, writes: bool) -> str | None:
    return next(filter(None, (redirect(path, writes) for redirect in REDIRECTS)), None)
