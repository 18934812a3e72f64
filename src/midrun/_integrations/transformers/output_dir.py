"""A trainer's `output_dir` as a run. It may also hold the stock trainer's checkpoints, which have the same names."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from midrun._checkpoint import request
from midrun._checkpoint.api import open as open_checkpoint
from midrun._checkpoint.checkpointer import Checkpointer
from midrun._checkpoint.run.retention import Retention
from midrun._checkpoint.run.steps import TRAINER_NAMES
from midrun._checkpoint.save import Save
from midrun._distributed.collective import start_collective
from midrun._errors import CheckpointError, CheckpointExists, CheckpointNotFound, CorruptCheckpoint, warn
from midrun._integrations.transformers.position import Position
from midrun._io.formats.native import commit
from midrun._io.formats.native.extras import ExtraFiles
from midrun._io.storage import Folder, LocalFolder, folder_at
from midrun._log import logger

TRAINER_STATE = "trainer_state.json"
_STAGING = ".midrun-files-"  # the start of the names of temporary folders
_STOCK_FILE = re.compile(
    r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|trainer_state\.json"
)


class Start(msgspec.Struct):
    """What a call of `train` goes on from. With a folder and no position, that is the stock trainer's."""

    folder: str | None = None
    step: int | None = None
    position: Position | None = None
    trainer_state: bytes = b""
    asked_step: int | None = None  # if the user has named a step of this run
    is_elsewhere: bool = False


class _TrainerRetention(Retention):
    """With a `limit`, as `save_total_limit`: the best and the newest stay, and then the newest of the rest."""

    limit: int | None = None
    best_step: int | None = None
    keeps_newest = True
    stock_steps: Callable[[], list[int]] = list

    def to_delete(self, steps: list[int], metrics_of: Callable[[int], Mapping[str, float] | None]) -> list[int]:
        if self.limit is None:
            return [step for step in super().to_delete(steps, metrics_of) if step != self.best_step]
        kept = self.within_limit([*steps, *self.stock_steps()])
        return [step for step in steps if step not in kept]

    def within_limit(self, steps: list[int]) -> set[int]:
        kept = {*sorted(steps)[-1:] * self.keeps_newest, *({self.best_step or -1} & set(steps))}
        return kept.union(sorted(set(steps) - kept, reverse=True)[: max(0, (self.limit or 0) - len(kept))])


class OutputDir(Checkpointer):
    _step_names, _retention_type = TRAINER_NAMES, _TrainerRetention
    _retention: _TrainerRetention
    # Gives a due save's extra files, and the best step. It is given a folder, the same on all ranks, to put files in.
    before_save: Callable[[str], tuple[ExtraFiles, int | None]]
    _saves = 0

    def __init__(self, directory: str, limit: int | None, **options: Any) -> None:
        super().__init__(directory, **options)
        if not isinstance(self._run.folder, LocalFolder):
            raise ValueError(
                f"A Trainer's output_dir is a folder; got {directory}. Copy steps to a bucket in on_saved."
            )
        if limit is not None and limit > 0:
            self._retention.active, self._retention.limit = True, limit
            self._retention.stock_steps = self._stock_steps

    def path_of(self, step: int) -> str:
        return self._run.at(step).path

    def find_start(self, wanted: str | bool | None, known_step: int | None) -> Start:
        """`wanted` is `resume_from_checkpoint`. `known_step` is where a first try has really been resumed from."""
        with start_collective(self._channel, f"read {self._run.folder}") as collective:
            start: Start = collective.on_rank_0(partial(self._find_start, wanted, known_step), Start)
        if start.is_elsewhere and start.folder and start.step is not None:
            self._earlier_step = folder_at(start.folder), start.step
        return start

    def keep_only(self, best: int) -> None:
        """What `save_total_limit=1` asks at the end. Pinned steps stay."""
        self._retention.best_step, self._retention.keeps_newest = best, False
        if self._channel.rank == 0:
            self._durable.pruner.prune()
            self._rotate_others(sys.maxsize)

    def _start(self, step: int, state: Any, metrics: Mapping[str, Any] | None, force: bool) -> bool:
        self._saver.background.join()  # the save before must keep the step that was the best at its time
        self._saves += 1
        self._extra_files, self._retention.best_step = self.before_save(self._staging(self._saves))
        if self._channel.rank == 0:
            self._clear_the_way(step)
        return super()._start(step, state, metrics, force)

    def _finish(self, save: Save, step: int, *args: Any) -> None:
        next_one = self._staging(self._saves + 1)  # which another rank may be writing to by the end
        super()._finish(save, step, *args)
        for folder in Path(self._run.folder.path).glob(f"{_STAGING}*") if save.collective.rank == 0 else ():
            if str(folder) != next_one:
                shutil.rmtree(folder, ignore_errors=True)
        if save.collective.rank == 0 and self._retention.limit and not self._went_aside:
            with save.collective.explaining():
                self._rotate_others(step)

    def _staging(self, number: int) -> str:
        return str(Path(self._run.folder.path, f"{_STAGING}{number}"))

    def _find_start(self, wanted: str | bool | None, known_step: int | None) -> Start:
        run, stock = self._run, self._stock_steps()
        steps = run.steps()
        if wanted is False:
            if steps or stock:
                raise CheckpointExists(
                    f"{run.folder} holds a run, and resume_from_checkpoint is False. To start over, choose another "
                    "output_dir."
                )
            return Start()
        if isinstance(wanted, str):
            return self._named_start(folder_at(wanted), steps, known_step)
        if stock and stock[-1] > max(steps, default=-1):
            if steps:
                raise CheckpointError(
                    f"{run.at(stock[-1])} is the stock trainer's, and newer than midrun's {run.at(steps[-1])}. To "
                    "go on from it, pass it as resume_from_checkpoint with another output_dir; or else remove it."
                )
            return Start(run.at(stock[-1]).path, stock[-1])
        if not steps and wanted and not run.up_to_newest():
            raise ValueError(f"No valid checkpoint found in output directory ({run.folder})")
        return self._newest(steps, known_step)

    def _named_start(self, folder: Folder, steps: list[int], known_step: int | None) -> Start:
        """Like `resume(step=)`, it counts once, so that it can stay in a script that restarts by itself."""
        head, real = commit.summary(folder), os.path.realpath(folder.path)
        if head and head.step in steps and real == os.path.realpath(self.path_of(head.step)):
            if known_step is None and not request.fulfilled(self._run, steps, {"step": head.step}):
                known_step = head.step
            return msgspec.structs.replace(self._newest(steps, known_step), asked_step=head.step)
        if steps:
            warn(f"{self._run.folder} has steps of its own by now, so it goes on from those and not from {folder}.")
            return self._newest(steps, known_step)
        if head:
            return msgspec.structs.replace(_start_at(folder), is_elsewhere=True)
        if not folder.has(TRAINER_STATE):
            raise CheckpointNotFound(f"{folder} is no checkpoint of a Trainer: it has no {TRAINER_STATE}.")
        return Start(folder.path)

    def _newest(self, steps: list[int], known_step: int | None) -> Start:
        """If it is damaged, `resume` says so."""
        for step in reversed(steps if known_step is None else [known_step]):
            try:
                return _start_at(self._run.at(step))
            except CorruptCheckpoint:
                continue
        return Start()

    def _stock_steps(self) -> list[int]:
        """The stock trainer writes its state last, so a folder without that is torn."""
        return [step for step, names in self._others().items() if TRAINER_STATE in names]

    def _others(self) -> dict[int, list[str]]:
        """The files in each folder of a step's name that midrun has no file in."""
        listed = {step: self._run.at(step).list() for step in self._run.listed() if not self._run.at(step).is_link()}
        return {step: names for step, names in listed.items() if commit.status(names) == "none"}

    def _clear_the_way(self, step: int) -> None:
        """Set aside the stock trainer's folders from this step on, which are torn or of a branch that was left.

        Its weights would be loaded in the place of ours, and its later steps would count as the run's newest.
        """
        for other in (each for each in self._run.listed() if each >= step):
            names = (folder := self._run.at(other)).list()
            if commit.status(names) == "none" and any(map(_STOCK_FILE.fullmatch, names)):
                aside = self._run.folder.child(f"abandoned-checkpoint-{other}-{os.urandom(4).hex()}")
                os.rename(folder.path, aside.path)
                logger.warning("midrun: %s was in the way, and is now %s.", folder, aside)

    def _rotate_others(self, newest: int) -> None:
        """As `save_total_limit` asks: old checkpoints of the stock trainer, and what callbacks have put into ours."""
        kept = self._retention.within_limit([*self._run.steps(), *self._stock_steps()])
        for step in self._others().keys() - kept:
            if step < newest:
                shutil.rmtree(self.path_of(step), ignore_errors=True)
                logger.info("deleted %s", self.path_of(step))


def _start_at(folder: Folder) -> Start:
    checkpoint = open_checkpoint(folder.path)
    if "progress/position" not in checkpoint:
        raise CheckpointError(f"{folder} was not saved by an attached Trainer. Load its weights with midrun.load.")
    position = msgspec.json.decode(checkpoint["progress/position"], type=Position)
    return Start(folder.path, checkpoint.step, position, checkpoint["progress/trainer_state"])
