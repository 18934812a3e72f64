"""The loaders of a `fit`. Lightning has given them its distributed sampler by the time they are wrapped."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader

from midrun._errors import UnsupportedState
from midrun._integrations.lightning import compat
from midrun._integrations.loader import TrainerLoader
from midrun._integrations.parts import replacing


class Loader(TrainerLoader):
    """As with a bare loader, each iterator starts a new pass. One that exists at a resume goes on from there."""

    is_exhausted = False  # whether the newest iterator is

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._position:
            self.set_epoch(self._epoch + 1)
        self.is_exhausted = False
        return _Pass(self, super().__iter__())


class _Pass:
    def __init__(self, loader: Loader, batches: Iterator[Any]) -> None:
        self._loader, self._batches = loader, batches

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        if self._loader.is_exhausted:
            raise StopIteration
        try:
            return next(self._batches)
        except StopIteration:
            self._loader.is_exhausted = True
            raise


@contextmanager
def wrapped(combined: Any, is_wanted: Callable[[Any], bool], epoch: int) -> Iterator[list[Loader]]:
    """Wraps the wanted loaders of a `CombinedLoader` for a while. `epoch` is above 0 after a start from `ckpt_path`."""
    bare = combined.flattened
    for each in filter(is_wanted, bare):
        if not isinstance(each, DataLoader):
            raise UnsupportedState(
                f"The training data is a {type(each).__name__}, which has no position. Put it in a DataLoader, "
                "with batch_size=None if it gives whole batches; or pass exact=False."
            )
        compat.end_workers(each)  # those of the sanity check
    combined.flattened = [Loader(each) if is_wanted(each) else each for each in bare]
    loaders = [each for each in combined.flattened if isinstance(each, Loader)]
    for each in loaders:
        each.set_epoch(epoch)
    try:
        # Or Lightning would put their positions in its own files too, as arrays that `torch.load` refuses.
        with replacing(combined, _state_dicts=list):
            yield loaders
    finally:
        combined.flattened = bare
        for each in loaders:
            each.close()


def carries_over(loader: Any) -> bool:
    """Whether a validation loader keeps random state from one pass to the next."""
    if not isinstance(loader, DataLoader):
        return False
    return bool(loader.persistent_workers or loader.generator or getattr(loader.sampler, "generator", None))
