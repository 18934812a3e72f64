"""Under `midrun check`, a script's checkpoints go to a scratch folder that mirrors their paths."""

import os

VARIABLE = "MIDRUN_CHECK_FOLDER"


def mirror(path: str, *, writes: bool) -> str | None:
    """None outside a check, and for reading what the script has not written, such as pretrained weights."""
    if not (root := os.environ.get(VARIABLE)) or path.startswith(root):
        return None
    parts = (part.replace(":", "") for part in path.replace(os.sep, "/").split("/"))
    mirrored = os.path.join(root, "files", *(part for part in parts if part not in ("", "..")))
    return mirrored if writes or os.path.exists(mirrored) else None
