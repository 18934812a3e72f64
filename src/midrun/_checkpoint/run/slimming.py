"""`slim=`: cutting the steps that are kept for the long term down to some leaves, after retention.

All ranks share the work, as they do in a save, so it takes less time than one. The result replaces the step atomically.
"""

from collections.abc import Callable, Iterable
from functools import partial

from midrun import _patterns
from midrun._checkpoint.run.pruner import Pruner
from midrun._checkpoint.run.steps import Run
from midrun._checkpoint.save import Save
from midrun._distributed.collective import Collective
from midrun._errors import CheckpointError, CorruptCheckpoint
from midrun._io import tree
from midrun._io.formats.native import commit
from midrun._io.formats.native.commit import Draft
from midrun._io.formats.native.index import PackIndex
from midrun._io.formats.native.manifest import MANIFEST
from midrun._io.slim import Slim
from midrun._log import logger

_AT_A_TIME = 4  # steps after one save, since the next save waits for them


class Slimmer:
    def __init__(self, run: Run, pruner: Pruner, patterns: Iterable[str], notify: Callable[[str], None]) -> None:
        self._run, self._pruner, self._patterns, self._notify = run, pruner, tuple(patterns), notify
        self._is_checked = False
        self._settled: set[int] = set()  # on rank 0: the steps that are slim, or cannot be slimmed

    def check_patterns(self, save: Save) -> None:
        """At the first save: a pattern with a typo would throw away what it was meant to keep."""

        def decide(unmatched: list[list[str]]) -> None:
            if nowhere := set(self._patterns).intersection(*unmatched):
                entries = ", ".join(getattr(save.snapshot.tree, "items", ())) or "none"
                raise CheckpointError(
                    f"In slim, {min(nowhere)!r} matches no leaf of the state; nothing was saved. Name what an old step "
                    f"should keep. The state's entries are: {entries}."
                )

        if self._patterns and not self._is_checked:
            leaves = [name for name, _ in tree.leaves(save.snapshot.tree)]
            save.collective.gather_broadcast(partial(self._unmatched, leaves), decide, (list[str], None))
            self._is_checked = True

    def slim_due(self, collective: Collective, check_lock: Callable[[], None]) -> None:
        """A step that cannot be slimmed stays whole, and training goes on."""
        for step in collective.on_rank_0(self._due, list[int]) if self._patterns else ():
            collective.action, collective.outcome = f"slim step {step} of {self._run.folder}", ""
            draft = Draft(self._run.at(step), replace=True)
            try:
                self._slim(collective, step, draft, check_lock)
            except BaseException as error:
                draft.discard(others_may_write=not collective.all_heard)
                if not isinstance(error, CheckpointError) or not collective.all_heard:
                    raise
                # Only a failure of the storage may pass.
                if not isinstance(error, OSError):
                    self._settled.add(step)
                if collective.rank == 0 and self._run.at(step).has(MANIFEST):
                    self._notify(f"step {step} was not slimmed. {error}")

    def went_back(self) -> None:
        self._settled.clear()

    def _due(self) -> list[int]:
        due: list[int] = []
        for step in reversed(self._pruner.long_term()):
            if len(due) == _AT_A_TIME:
                break
            if step not in self._settled and not self._can_be_slimmed(step):
                self._settled.add(step)
            if step not in self._settled and not self._pruner.must_stay_whole(step):
                due.append(step)
        return due

    def _can_be_slimmed(self, step: int) -> bool:
        folder = self._run.at(step)
        if folder.is_link() or folder.child(MANIFEST).is_link():  # the files are another run's
            return False
        try:
            return (head := commit.summary(folder)) is not None and not head.slim
        except CheckpointError:
            return False

    def _slim(self, collective: Collective, step: int, draft: Draft, check_lock: Callable[[], None]) -> None:
        folder, leaves = draft.folder, dict[str, set[int]]()
        index = collective.on_all_ranks(partial(PackIndex, folder))
        slim = Slim(index, self._patterns)

        def begin() -> tuple[str, set[int]]:
            leaves.update(slim.leaves())
            if unmatched := self._unmatched(list(leaves)):
                raise CheckpointError(f"In slim, {unmatched[0]!r} matches none of its leaves.")
            draft.begin()
            return draft.token, set[int]().union(*leaves.values())

        def write() -> dict[int, str]:
            commit.is_pending(folder, token)  # waits until this host sees the draft
            ranks = range(collective.rank, index.world_size, collective.size)
            try:
                return {rank: slim.write_rank(token, rank, arrays) for rank in ranks}
            except EOFError:
                raise CorruptCheckpoint(f"{folder} is damaged: a pack is cut off.") from None

        def finish(written: list[dict[int, str]]) -> None:
            check_lock()
            if self._pruner.must_stay_whole(step):
                draft.discard(others_may_write=False)
                return
            indexes = [written[rank % collective.size][rank] for rank in range(index.world_size)]
            draft.commit(slim.encode_manifest(token, leaves, indexes))
            self._settled.add(step)
            logger.info("slimmed step %d of %s to %s", step, self._run.folder, ", ".join(self._patterns))

        token, arrays = collective.on_rank_0(begin, tuple[str, set[int]])
        collective.gather_broadcast(write, finish, (dict[int, str], None))

    def _unmatched(self, leaves: list[str]) -> list[str]:
        return [pattern for pattern in self._patterns if not any(map(_patterns.matcher([pattern]), leaves))]
