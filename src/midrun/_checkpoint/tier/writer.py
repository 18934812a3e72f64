"""Adding steps to a run through the local tier. It has the methods of the `RunWriter` that it wraps."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from midrun._checkpoint.run import branches
from midrun._checkpoint.run.order import StepOrder
from midrun._checkpoint.run.retention import Retention
from midrun._checkpoint.run.steps import Run
from midrun._checkpoint.run.unchanged import is_stored
from midrun._checkpoint.run.writer import RunWriter
from midrun._checkpoint.save import Destination, Save
from midrun._checkpoint.schedule import Schedule
from midrun._checkpoint.tier import recovery
from midrun._checkpoint.tier.folder import LocalStep, NodeFolder, Origin, Part
from midrun._checkpoint.tier.upload import check_is_there, refusals, upload
from midrun._checkpoint.tier.uploader import Entry, Uploader
from midrun._checkpoint.watch import Finding
from midrun._distributed.channel import Channel
from midrun._distributed.collective import Collective
from midrun._errors import CheckpointError, CheckpointExists, Damaged, StorageError, warn
from midrun._io import values
from midrun._io.formats.native import manifest
from midrun._io.formats.native.commit import Draft
from midrun._io.formats.native.index import PackIndex
from midrun._io.formats.native.manifest import NonFinite
from midrun._io.sharing import Sharing
from midrun._io.storage import LocalFolder
from midrun._log import logger


class _Part(Draft):
    """A rank's own folder. The manifest is only kept, since each rank has to commit it."""

    data = b""

    def begin(self) -> None:
        pass

    def commit(self, data: bytes, is_being_read: Callable[[], bool] = lambda: False) -> None:
        self.data = data


class TieredWriter:
    """Every rank has one. `order` is that of the saves, and the `durable` writer's own is that of the uploads."""

    channel: Channel  # for the uploads alone

    def __init__(
        self, run: Run, durable: RunWriter, local: LocalFolder, schedule: Schedule, *, shares: bool, timeout: float
    ) -> None:
        self._run, self._durable, self._schedule, self._timeout = run, durable, schedule, timeout
        self.order, self.notices, self._node = StepOrder(run), durable.notices, NodeFolder(local, run.folder)
        self._sharing = Sharing(shares, self.notices.append if shares else lambda advice: None)
        self._uploader = Uploader(str(run.folder), self._upload_due, self._claim, self._kept, self.notices.append)
        self._origin = Origin()
        self._saves, self._has_told_of_full_disk = 0, False
        self._copy: str | None = None  # the id of the local copy of the newest durable step
        self._durable_at = self._last_due = time.monotonic()
        self._begin_branch()

    @property
    def lend_copies(self) -> Callable[[PackIndex], None] | None:
        return recovery.lend_copies(self._node)

    def recover(self, collective: Collective) -> None:
        """Before a resume: upload the whole local steps that are newer than the run's folder."""

        def look() -> list[Part]:
            with suppress(OSError):
                if (parts := self._node.parts()) and not self._node.lock(collective.rank):
                    return []  # a live job's, which uploads them itself
            return parts

        found = collective.gather_broadcast(look, partial(recovery.survey, self._run), (list[Part], recovery.Survey))
        self._origin, self._copy = found.origin, found.copy
        if found.passed_over and collective.rank == 0:
            warn(found.passed_over)
        action = collective.action, collective.outcome
        self._durable.resumed(found.steps[-1] if found.steps else None, found.steps, was_chosen=False)
        # All of them, since a rule may keep an earlier one. None is cleared away, since any may be the one to resume.
        for saved, holders in found.candidates:
            self._durable.branch = saved.branch
            self._origin = replace(self._origin, branches=[saved.branch])
            try:
                self._upload(collective, saved, [rank for rank, each in enumerate(holders) if each == collective.rank])
                self._origin = Origin([saved.branch], saved.step, saved.time)
            except Damaged as damage:
                warn(f"passing over a damaged local step. {damage.finding}")
        collective.action, collective.outcome = action
        self._begin_branch()

    def resumed(self, step: int | None, found: list[int], *, was_chosen: bool) -> None:
        self.order.resumed(step, found, was_chosen=was_chosen)
        self._durable.resumed(step, found, was_chosen=was_chosen)
        self._schedule.last, self._durable_at = step, time.monotonic()

    def go_back(self, collective: Collective) -> None:
        self._durable.go_back(collective)
        collective.on_rank_0(self._claim)
        self._origin, self._copy = Origin(step=self.order.current), None
        self.order.went_back()

    def admit(self, save: Save, step: int, force: bool) -> bool:
        """As `RunWriter.admit`. After a resume, it needs the run's folder only to save that step again."""
        collective, order, newest = save.collective, self.order, self._uploader.newest
        self._uploader.check_is_alive()
        self._durable.check_patterns(save)
        if not self._saves:
            collective.on_all_ranks(partial(self._lock_node, collective.rank))
        if order.found is None and order.current is None:
            self._durable.order.first = order.first
            order.current = collective.gather_broadcast(
                self._node.parts, self._begin_unresumed, (list[Part], int | None)
            )
        order.check_next(step, force)
        if step != order.current:
            return True
        if newest is None:
            return not self._durable.is_unchanged(save, step)
        save.metrics = newest.metrics | (save.metrics or {})
        is_same = values.encode(save.metrics) == values.encode(newest.metrics)
        part = self._node.at(step, newest.saved.id, collective.rank)
        return not collective.gather_broadcast(lambda: is_same and is_stored(save, part), all, (bool, bool))

    def write(self, save: Save, step: int, on_arrays_read: Callable[[], None]) -> None:
        self._saves += 1
        try:
            self._write_locally(save, step)
        except StorageError as error:
            if not save.collective.all_heard:
                raise
            if save.collective.rank == 0 and not self._has_told_of_full_disk:
                self.notices.append(f"saves go straight to {self._run.folder} whenever local storage fails. {error}")
            self._has_told_of_full_disk = True
            self._make_way(save.collective)
            self._durable.write(save, step, on_arrays_read)
            self._uploader.superseded()
            self._node.delete_all()
            self._origin = replace(self._origin, step=step)
            self._copy, self._durable_at = None, time.monotonic()
        else:
            on_arrays_read()
        self.order.committed(step)

    def write_aside(self, save: Save, step: int, on_arrays_read: Callable[[], None]) -> None:
        self._make_way(save.collective)
        self._durable.write_aside(save, step, on_arrays_read)

    def raise_failure(self) -> None:
        self._uploader.failures.raise_failure()

    def flush(self) -> None:
        """Wait until the newest step is durable."""
        self.raise_failure()
        self._uploader.flush(self._timeout)

    def flush_unasked(self) -> None:
        """For a Checkpointer that was never closed. A failure is reported when the process ends."""
        self._uploader.failures.attempt(self.flush)

    def release(self) -> None:
        uploader = self._uploader
        uploader.stop()
        if uploader.was_refused:  # it has said that nothing was saved
            self._node.delete_all(but={of.id for of, *_ in self._node.parts() if of.branch != self._durable.branch})
        elif uploader.newest and uploader.newest.saved.id == self._copy:
            self._node.delete_all(but=[uploader.newest.saved.id])
        self._node.release()
        self._durable.release()

    def _begin_branch(self) -> None:
        self._durable.branch = branches.new()
        self._uploader.restart()
        self._around_nan: dict[tuple[str, bool], tuple[int, int]] = {}  # the entries on either side of its start
        self._best: dict[int, dict[str, float]] = {}  # the metrics of the best steps so far

    def _lock_node(self, rank: int) -> None:
        with suppress(OSError):  # the save will fall back
            if not self._node.lock(rank):
                raise CheckpointError(
                    f"Another Checkpointer is saving {self._run.folder} to {self._node.folder}; nothing was saved. "
                    "Stop or close that one, or give this run a folder of its own."
                )

    def _begin_unresumed(self, found: list[list[Part]]) -> int | None:
        """On rank 0. Returns the step to count on from."""
        candidates = recovery.survey(self._run, found).candidates
        if candidates and (self.order.first or 0) <= candidates[-1].saved.step:
            raise CheckpointExists(
                f"{self._node.folder} already has step {candidates[-1].saved.step} of this run; nothing was saved. To "
                "continue it, first call `state, step = ckpt.resume(state)`; to start over, choose another folder."
            )
        return self._claim()

    def _claim(self) -> int | None:
        if self._origin.branches:
            check_is_there(self._run.folder)
        with refusals(self._run.folder):
            return self._durable.claim()

    def _make_way(self, collective: Collective) -> None:
        """For a write to the run's folder that is no upload."""
        collective.on_rank_0(partial(self._uploader.drain, self._timeout))

    def _write_locally(self, save: Save, step: int) -> None:
        collective, rank, before = save.collective, save.collective.rank, self._uploader.newest
        id_ = collective.on_rank_0(lambda: os.urandom(4).hex(), str)
        draft, findings = _Part(folder := self._node.at(step, id_, rank), replace=False), list[Finding]()

        def describe() -> tuple[Entry, bytes]:
            head = manifest.decode_summary(draft.data, str(folder))
            branch = self._durable.branch
            saved = LocalStep(step, id_, head.time, collective.size, branch, self._origin, findings, save.stall_seconds)
            return Entry(self._saves, saved, dict(save.metrics or {})), draft.data

        def judge(found: list[Finding]) -> NonFinite:
            findings.extend(found)  # they are judged against the step before in the run's folder, at the upload
            return NonFinite()

        previous = before and self._node.at(before.saved.step, before.saved.id, rank)
        if not before and self._copy and self.order.current is not None:
            previous = self._node.at(self.order.current, self._copy, rank)
        try:
            collective.on_all_ranks(folder.create)
            save.store(Destination(draft, sharing=self._sharing, previous=previous, judge=judge, is_local=True))
            entry, data = collective.on_rank_0(describe, tuple[Entry, bytes])
            commit = partial(self._node.commit, entry.saved, rank, data)
            needed = collective.gather_broadcast(commit, lambda _: self._saved(entry, before), (None, list[str]))
        except BaseException:
            if collective.all_heard:  # otherwise it may be whole, and all that is left
                self._node.delete(folder)
            raise
        self._uploader.saved(entry, self.channel)
        self._node.delete_all(but=needed)

    def _saved(self, entry: Entry, before: Entry | None) -> list[str]:
        """On rank 0, once every rank has committed its part. Returns the ids of the local steps to keep."""
        saved, now, due = entry.saved, time.monotonic(), []
        troubles = _troubles(entry)
        self._around_nan = {each: pair for each, pair in self._around_nan.items() if each in troubles}
        if new := troubles - _troubles(before):
            due = [before, entry] if before else [entry]  # otherwise any step before is durable
            self._around_nan |= dict.fromkeys(new, (due[0].number, entry.number))
        scores = self._best | {saved.step: entry.metrics}
        is_kept = saved.step in self._retention.long_term(sorted(scores), scores.get)
        if self._retention.metric is not None:
            self._best = {step: scores[step] for step in self._retention.best(sorted(scores), scores.get)}
        is_timely = self._schedule.is_due(saved.step) or now - self._last_due >= self._schedule.seconds
        is_again = saved.step == self.order.current
        if not due and (is_timely or is_again or is_kept):
            due = [entry]
        self._last_due = now if due else self._last_due
        durable = self._durable.order.current
        logger.info(
            "saved step %d to %s, with training stalled for %.3f s; %s",
            *(saved.step, self._node.folder, saved.stall_seconds),
            f"{self._run.folder} has "
            + ("no step yet" if durable is None else f"step {durable}, {saved.step - durable} behind")
            + f", and got nothing for {now - self._durable_at:.0f} s",
        )
        return [saved.id, *self._uploader.add(entry, due), *filter(None, [self._copy])]

    @property
    def _retention(self) -> Retention:
        return self._durable.pruner.retention

    def _kept(self, waiting: list[Entry]) -> list[Entry]:
        """The newest, and those that a rule would keep for good."""
        latest = {each.saved.step: each for each in waiting}
        named = self._retention.long_term(sorted(latest), lambda step: latest[step].metrics)
        needed = {waiting[-1].number}.union(*self._around_nan.values())
        return [each for step, each in latest.items() if step in named or each.number in needed]

    def _upload_due(self, collective: Collective, saved: LocalStep) -> None:
        self._upload(collective, saved, [collective.rank])
        try:
            self._durable.clear_away(collective)
        except StorageError as error:  # the step is durable, and must not be uploaded again
            if collective.rank == 0:
                self.notices.append(str(error))

    def _upload(self, collective: Collective, saved: LocalStep, ranks: list[int]) -> None:
        with self._schedule.saving():
            info = upload(collective, self._durable, self._node, saved, ranks)
            if self._schedule.follows_stalls:
                self._schedule.stalled(info.write_seconds)
        self._copy, self._durable_at = saved.id, time.monotonic()
        for rank in ranks:
            self._node.note_upload(saved, rank)
        self._durable.committed(collective, info)


def _troubles(entry: Entry | None) -> set[tuple[str, bool]]:
    """Each leaf that is not finite, with False; and again with True if it has NaN."""
    findings = entry.saved.findings if entry else ()
    return {(each.name, has_nan) for each in findings for has_nan in (False, each.has_nan)}
