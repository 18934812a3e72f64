"""The file by which a trainer's callback tells a scheduler that the run is complete."""

from midrun._distributed import job
from midrun._errors import explained
from midrun._io.storage import folder_at, split


def write_marker(path: str | None, *, done: bool) -> None:
    """Write it if training is `done`, and otherwise remove it."""
    if path is not None and job.current().rank == 0:
        folder, name = split(folder_at(path, writes=True))
        with explained(f"write {path}", "The checkpoints are intact."):
            folder.create()
            folder.delete(name)
            if done:
                folder.write(name, b"COMPLETED")
            folder.sync()
