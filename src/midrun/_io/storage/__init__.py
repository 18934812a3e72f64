"""Where bytes are kept: local folders and cloud buckets, behind one interface (`folder.py`).

Nothing here knows what the bytes mean.
"""

import os
import re
from urllib.parse import unquote, urlsplit

from midrun._errors import CheckpointError
from midrun._io.storage import redirect
from midrun._io.storage.folder import Folder
from midrun._io.storage.local import LocalFolder

PathLike = str | os.PathLike[str]

TIMEOUT = 600
_MANGLED_URL = re.compile(r"(?:^|[/\\])(s3[an]?|gs|gcs|az|abfss?|wasbs?|r2|hdfs|hf|https?):[/\\](.*)", re.IGNORECASE)

__all__ = ["TIMEOUT", "Folder", "LocalFolder", "PathLike", "folder_at", "split"]


def folder_at(path: PathLike, timeout: float = TIMEOUT, *, writes: bool = False) -> Folder:
    """Return the folder at a path or URL, which need not exist. A bucket's requests are retried for `timeout` s."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The path comes first, as a str or a Path; got {type(path).__name__}.")
    text = os.fsdecode(path)
    if text.startswith("file:/"):
        text = _local_path(text)
    if not text:
        raise ValueError("The path is empty. Name a folder, or pass '.' for the current one.")
    # Absolute, so that a later chdir cannot move a run.
    full = text if "://" in text else _absolute(os.path.expanduser(text))
    if elsewhere := redirect.redirected(full, writes=writes):
        return LocalFolder(elsewhere)
    if text.startswith(("s3://", "gs://", "az://")):
        try:
            import botocore  # noqa: F401

            from midrun._io.storage.clouds import bucket_at
        except ImportError as error:
            raise CheckpointError(
                f"{text} needs midrun's extra `cloud`, and {error.name} is missing: pip install obstore boto3 tenacity"
            ) from None
        return bucket_at(text, timeout)
    if "://" in text:
        raise CheckpointError(f"{text} is a URL that midrun cannot reach. Pass a path, or s3://, gs:// or az://.")
    # `Path` turns s3://a into s3:/a. Refuse to write there, but read a folder of that name if one exists.
    if (url := _MANGLED_URL.search(text)) and (writes or not os.path.exists(full)):
        raise ValueError(
            f"{text} looks like the URL {url[1]}://{url[2]} after it lost a slash, as it does in Path, abspath or "
            "normpath. Pass the URL as a string, as it is."
        )
    return LocalFolder(full)


def _local_path(url: str) -> str:
    parts = urlsplit(url, allow_fragments=False)
    if parts.netloc not in ("", "localhost", "~", "."):
        raise ValueError(
            f"{url} names the host {parts.netloc}. An absolute path follows three slashes: file:///runs/a."
        )
    return parts.netloc.removeprefix("localhost") + unquote(parts.path + "?" * bool(parts.query) + parts.query)


def _absolute(path: str) -> str:
    """Like `abspath`, except that ".." after a link means the parent of the link's target, as it does to the system."""
    through, dots, rest = f"{path}/".rpartition("/../")
    return os.path.abspath(os.path.join(os.path.realpath(f"{through}/.."), rest.lstrip("/")) if dots else path)


def split(path: Folder) -> tuple[Folder, str]:
    """The folder that holds a path, and its name there."""
    parent, name = os.path.split(path.path.rstrip("/"))
    return path.parent_in_bucket() or folder_at(parent), name
