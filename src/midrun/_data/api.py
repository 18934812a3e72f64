"""`resumable`. It imports torch only when it is called."""

from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

    from midrun._data.loader import ResumableLoader

T = TypeVar("T")


def resumable(loader: "DataLoader[T]") -> "ResumableLoader[T]":
    """Wrap a PyTorch `DataLoader` so that its position can be saved and resumed.

    Iterate over the result, and put that in the state. After a resume it yields the same batches as an unbroken run,
    random augmentation included. It has `epoch`, `position`, `state_dict()` and `load_state_dict()`; all other
    attributes are the wrapped loader's.

    The wrapper draws its seed here, from the loader's `generator` or else from torch's global RNG, so seed before you
    wrap. It calls `set_epoch` on the sampler or iterable dataset for you.

    Args:
        loader: a `DataLoader`, or torchdata's `StatefulDataLoader`, with any workers, sampler and `collate_fn`. It
            may have been prepared by Accelerate, and then keeps its order. A loader that is wrapped
            already is returned as it is.

    Returns:
        The loader to iterate over.

    Raises:
        TypeError: if `loader` is not a `DataLoader`.
        UnsupportedState: if it has `in_order=False`, reads a DataPipe, or has its own `__iter__`.

    Example:
        >>> import midrun, torch
        >>> def make_loader():
        ...     return midrun.resumable(torch.utils.data.DataLoader(range(6), batch_size=2))
        >>> loader = make_loader()
        >>> next(iter(loader))
        tensor([0, 1])
        >>> midrun.save("position", {"data": loader})
        >>> list(midrun.load("position", {"data": make_loader()})["data"])
        [tensor([2, 3]), tensor([4, 5])]
    """
    from midrun._data.fabric import FabricLoader, is_fabrics
    from midrun._data.loader import ResumableLoader

    if is_fabrics(loader):
        return FabricLoader(loader)
    return loader if isinstance(loader, ResumableLoader) else ResumableLoader(loader)
