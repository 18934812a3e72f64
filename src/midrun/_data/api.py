"""`resumable`. It imports torch only when it is called."""

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

    from midrun._data.loader import ResumableLoader

T = TypeVar("T")


def resumable(loader: "DataLoader[T]") -> "ResumableLoader[T]":
    """Wrap a PyTorch `DataLoader` so that its position can be saved. Iterate over the result."""
    from midrun._data.loader import ResumableLoader

    return loader if isinstance(loader, ResumableLoader) else ResumableLoader(loader)
