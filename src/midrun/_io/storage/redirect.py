"""Under `midrun check`, a script's checkpoints go to a scratch folder that mirrors their paths."""

import os

VARIABLE = "MIDRUN_CHECK_FOLDER"
_WRITTEN = ".midrun-check"  # after a mirrored path, the mark that the script writes there


def mirror(path: str, *, writes: bool) -> str | None:
    """None outside a check, and for reading what the script has not written, such as pretrained weights."""
    if not (root := os.environ.get(VARIABLE)) or path.startswith(root):
        return None
    parts = [part.replace(":", "") for part in path.replace(os.sep, "/").split("/") if part not in ("", "..")]
    above = [os.path.join(root, "files", *parts[:length]) for length in range(len(parts) + 1)]
    if any(os.path.exists(each + _WRITTEN) for each in above):
        return above[-1]
    if not writes:
        return None
    os.makedirs(os.path.dirname(above[-1]), exist_ok=True)
    open(above[-1] + _WRITTEN, "w").close()
    return above[-1]
