"""The loaders of a `fit`. Lightning has given them its distributed sampler by the time they are wrapped."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from midrun._checkpoint.api import load
from midrun._checkpoint.checkpointer import Checkpointer
from midrun._errors import CorruptCheckpoint, UnsupportedState
from midrun._integrations.lightning import compat
from midrun._integrations.loader import TrainerLoader
from midrun._integrations.parts import LazyState, replacing
from midrun._io.storage import PathLike

_AT_START = "datamodule_at_start"


class Data:
    """Wraps the loaders whenever Lightning builds them. A tuner or `estimated_stepping_batches` has it do that early.

    A DataModule may build its loaders from its state, and that is long before a resume. So the state that it had then
    is saved too, and read ahead of the rest.
    """

    def __init__(self, trainer: Any, directory: PathLike, *, exact: bool) -> None:
        self._trainer, self._directory, self._exact = trainer, directory, exact
        self.loaders: list[Loader] = []
        self._at_start: Any = {}
        self._is_read, self._epoch = False, 0
        self._hooks, self._wrappers = ExitStack(), ExitStack()
        fit = trainer.fit_loop
        for loop, name, method in [
            (fit, "setup_data", self._build_for_training),
            (fit, "_load_combined_loader_states", self._before_first_iterator),
            (fit.epoch_loop.val_loop, "setup_data", self._build),
        ]:
            self._hooks.enter_context(replacing(loop, **{name: partial(method, getattr(loop, name))}))
        compat.drop_data(trainer)

    def close(self) -> None:
        with self._hooks:
            self._wrappers.close()

    def before_loop(self) -> None:
        if self._epoch != self._trainer.current_epoch:  # they were built before `ckpt_path` was read
            compat.drop_data(self._trainer)

    def wrap_validation(self) -> None:
        if self._exact and (combined := compat.validation_data(self._trainer)) is not None:
            self._wrap(combined, _carries_over)

    def state(self) -> dict[str, Any]:
        """The keys are stored names."""
        state = {_AT_START: LazyState(lambda: self._at_start, partial(setattr, self, "_at_start"))}
        return state | ({"data": list(self.loaders)} if self._exact else {})

    def _build_for_training(self, stock: Callable[[], None]) -> None:
        if compat.training_data(self._trainer) is None:
            self._wrappers.close()
            self.loaders = []
        self._build(stock)

    def _build(self, stock: Callable[[], None]) -> None:
        module = self._trainer.datamodule
        if not self._is_read and module is not None and compat.overrides(module, "load_state_dict"):
            self._is_read = True
            if state := self._read_state_at_start():
                module.load_state_dict(state)
        stock()

    def _read_state_at_start(self) -> Any:
        found: list[Any] = []
        with Checkpointer(self._directory) as run:
            steps = self._trainer.strategy.broadcast(run.steps())
        for step in reversed(steps):
            with suppress(CorruptCheckpoint):  # the resume will pass over it too, and say so
                load(self._directory, {_AT_START: LazyState(dict, found.append)}, step=step, select=_AT_START)
                return found[0]
        return None

    def _before_first_iterator(self, stock: Callable[[], None]) -> None:
        stock()
        trainer, self._epoch = self._trainer, self._trainer.current_epoch
        if trainer.datamodule is not None:
            self._at_start = copy.deepcopy(trainer.datamodule.state_dict())
        if self._exact:
            self._wrap(compat.training_data(trainer), lambda _: True)

    def _wrap(self, combined: Any, is_wanted: Callable[[Any], bool]) -> None:
        self.loaders += self._wrappers.enter_context(_wrapped(combined, is_wanted, self._trainer.current_epoch))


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
def _wrapped(combined: Any, is_wanted: Callable[[Any], bool], epoch: int) -> Iterator[list[Loader]]:
    """Wraps the wanted loaders of a `CombinedLoader` for a while. `epoch` is above 0 after a start from `ckpt_path`."""
    bare = combined.flattened
    for each in filter(is_wanted, bare):
        if not isinstance(each, DataLoader):
            raise UnsupportedState(
                f"The training data is a {type(each).__name__}, which has no position. Put it in a DataLoader, "
                "with batch_size=None if it gives whole batches; or pass exact=False."
            )
        compat.end_workers(each)  # those of the sanity check
    compat.set_loaders(combined, [Loader(each) if is_wanted(each) else each for each in bare])
    loaders = [each for each in combined.flattened if isinstance(each, Loader)]
    for each in loaders:
        each.set_epoch(epoch)
    try:
        # Or Lightning would put their positions in its own files too, as arrays that `torch.load` refuses.
        with replacing(combined, _state_dicts=list):
            yield loaders
    finally:
        compat.set_loaders(combined, bare)
        for each in loaders:
            each.close()


def _carries_over(loader: Any) -> bool:
    """Whether a validation loader keeps random state from one pass to the next."""
    if not isinstance(loader, DataLoader):
        return False
    return bool(loader.persistent_workers or loader.generator or getattr(loader.sampler, "generator", None))
