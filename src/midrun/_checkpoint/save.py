"""One save, from live objects to a committed checkpoint. Every rank runs this code, and one process is a job of one.

1. **Snapshot** (`_state/flatten.py`). The state becomes a tree, and a list of views of its arrays' memory.
2. **Plan** (`_io/planner.py`). The ranks agree on who writes which piece.
3. **Write** (`_io/write.py`). Each rank writes its packs and its index.
4. **Commit** (`_io/formats/native/commit.py`). Rank 0 publishes the manifest, which makes the checkpoint visible.

`midrun.save` runs all four at once. A `Checkpointer` copies the arrays after the first (`async_save.py`), and runs the
others on a background thread. An error on any rank is raised on all, and the save's files are removed.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from midrun._checkpoint.watch import Finding, Watch
from midrun._distributed.collective import Collective
from midrun._errors import CheckpointError
from midrun._io import names, planner, values
from midrun._io.formats.native import checksums, commit, extras, manifest
from midrun._io.formats.native.commit import Draft
from midrun._io.formats.native.manifest import Manifest, NonFinite, Pack
from midrun._io.planner import ArrayTable, Assignment, GlobalPlan, LocalPlan, RankReport, StateSummary
from midrun._io.sharing import Sharing
from midrun._io.snapshot import Snapshot
from midrun._io.storage import Folder
from midrun._io.write import Written, write_rank
from midrun._progress import Progress
from midrun._state import adapters
from midrun._state.flatten import Flattened, flatten
from midrun._state.nodes import Node


@dataclass(frozen=True)
class SaveInfo:
    """What `on_saved` is told about a step that has become durable.

    | Attribute | Meaning |
    |---|---|
    | `step`, `path` | The step, and its folder or URL as a string |
    | `metrics` | The metrics that it was saved with |
    | `bytes` | The size of its arrays' files, of all processes |
    | `bytes_written` | Less than `bytes` if `share_unchanged` has reused files of the step before |
    | `stall_seconds` | How long the call of `save` took on process 0, including any wait for the save before |
    | `write_seconds` | How long writing and committing took, in the background |

    Example:
        >>> import midrun
        >>> with midrun.Checkpointer("run", on_saved=lambda info: print(info.step, info.metrics)) as ckpt:
        ...     _ = ckpt.save(1, {"n": 1}, metrics={"loss": 0.5})
        1 {'loss': 0.5}
    """

    __module__ = "midrun"

    step: int
    path: str
    metrics: dict[str, float]
    bytes: int
    bytes_written: int
    stall_seconds: float
    write_seconds: float


@dataclass(frozen=True)
class Destination:
    """Where a save goes. Only rank 0's draft counts, and only rank 0 makes the calls."""

    draft: Draft
    before_write: Callable[[], None] = lambda: None
    before_commit: Callable[[], None] = lambda: None
    sharing: Sharing | None = None
    previous: Folder | None = None  # the step that packs may be shared with
    first_token: Callable[[], str | None] = lambda: None  # the identity of the step that this saves again
    is_being_read: Callable[[], bool] = lambda: False  # whether that step's files must stay for now
    judge: Callable[[list[Finding]], NonFinite] | None = None  # with this, the arrays are scanned for NaN and infinity
    progress: Progress = field(default_factory=Progress)
    is_local: bool = False  # each rank has a folder of its own; and after a failure, the save may be stored elsewhere


class Save:
    """Call `take_snapshot`, or set `snapshot`; then `store`. Rank 0's metadata and metrics are the ones stored."""

    snapshot: Snapshot

    def __init__(self, collective: Collective, step: int | None = None) -> None:
        self.collective, self.step = collective, step
        self.metadata: dict[str, Any] | None = None
        self.metrics: dict[str, float] | None = None
        self.extra_files: extras.ExtraFiles | None = None
        self._started = time.monotonic()
        self._released: float | None = None
        self._table: ArrayTable | None = None  # on rank 0, once planned
        self._local_plan: LocalPlan | None = None  # of a local write, for if that fails
        self._packs: list[Pack] = []  # this rank's, once written
        self._watch = Watch()

    def take_snapshot(self, state: Any, internal: Callable[[Node, Flattened], Node] | None = None) -> Flattened:
        """Copies no array yet. `internal` gives what midrun saves besides the state."""
        root = adapters.walker().walk(state, "saved")
        adapters.synchronize(root)
        found = flatten(root, internal and partial(internal, root), alone=self.collective.size == 1, step=self.step)
        self.snapshot, self._watch = found.snapshot, Watch(found.weights, found.may_overflow)
        return found

    def release_caller(self) -> None:
        """Note that the training loop goes on from here, while `store` runs in the background."""
        self._released = time.monotonic()

    @property
    def stall_seconds(self) -> float:
        return (self._released or time.monotonic()) - self._started

    def store(self, to: Destination, on_arrays_read: Callable[[], None] = lambda: None) -> SaveInfo:
        """Plan, write and commit. `on_arrays_read` is called once the live arrays may change again."""
        started = time.monotonic()
        try:
            if to.judge and self._local_plan is None:
                self._watch.mark(self.snapshot)
            token, plan = self._plan(to)
            self._local_plan = plan if to.is_local else None
            total, written = self.collective.gather_broadcast(
                partial(self._write, to, token, plan, on_arrays_read),
                partial(self._commit, to, plan),
                (tuple[Written, list[Finding]], tuple[int, int]),
            )
        except BaseException:
            to.draft.discard(others_may_write=not self.collective.all_heard)
            raise
        if to.sharing:
            to.sharing.wrote(self._packs)
        seconds = self.stall_seconds, time.monotonic() - started
        return SaveInfo(self.step or 0, str(to.draft.folder), dict(self.metrics or {}), total, written, *seconds)

    def _plan(self, to: Destination) -> tuple[str, LocalPlan]:
        """Also begins the draft. Returns its token, which starts the name of each file, and this rank's work."""
        snapshot, folder = self.snapshot, to.draft.folder

        def begin(steps: list[int | None]) -> tuple[str, StateSummary | None]:
            _check_same_step(steps)
            to.before_write()
            to.draft.begin()
            return to.draft.token, planner.summarize(snapshot) if len(steps) > 1 and not is_planned else None

        def check_shared() -> None:
            if not to.is_local and not commit.is_pending(folder, token):
                raise CheckpointError(
                    f"{folder} is not the folder that process 0 is saving to; nothing was saved. "
                    "Give every process the same path, on storage that they all share."
                )

        def report(summary: StateSummary) -> RankReport:
            check_shared()
            return planner.report(snapshot, summary)

        def divide(summary: StateSummary, reports: list[RankReport]) -> tuple[set[str], list[Assignment]]:
            plan = GlobalPlan(summary, reports)
            self._table = plan.table()
            return plan.per_rank, plan.assignments

        is_planned = self._local_plan is not None
        token, summary = self.collective.gather_broadcast(
            lambda: self.step, begin, (int | None, tuple[str, StateSummary | None])
        )
        if self._local_plan is not None:  # planning has used up the snapshot
            self.collective.on_all_ranks(check_shared)
            return token, self._local_plan
        if summary is None:
            plan, self._table = planner.plan_alone(snapshot)
            return token, plan
        per_rank, assignment = self.collective.gather_scatter(
            partial(report, summary), partial(divide, summary), (RankReport, set[str], Assignment)
        )
        assert assignment is not None
        return token, planner.local_plan(snapshot, per_rank, assignment, self.collective.rank)

    def _write(
        self, to: Destination, token: str, plan: LocalPlan, on_arrays_read: Callable[[], None]
    ) -> tuple[Written, list[Finding]]:
        rank = self.collective.rank
        packs = to.sharing.arrange(plan.packs, to.previous, rank) if to.sharing else [(p, None) for p in plan.packs]

        def let_go() -> None:
            if to.is_local:
                return
            on_arrays_read()
            # Or arrays that training has replaced would keep their memory until the commit.
            for pack in [*self.snapshot.packs, *plan.packs, *(pack for pack, _ in packs)]:
                if pack.is_live:
                    pack.views = []

        to.progress.expect(sum(pack.size for pack, _ in packs))
        written, self._packs = write_rank(to.draft.folder, token, rank, plan, packs, let_go, to.progress.advance)
        return written, self._watch.findings(self.snapshot, (piece for pack, _ in packs for piece in pack.pieces))

    def _commit(
        self, to: Destination, plan: LocalPlan, reports: list[tuple[Written, list[Finding]]]
    ) -> tuple[int, int]:
        """On rank 0, once every rank's files are durable."""
        assert self._table is not None
        ranks, optional = [written for written, _ in reports], dict[str, Any]()
        if to.judge:
            optional["nonfinite"] = to.judge([each for _, found in reports for each in found])
        if first_token := to.first_token():
            optional["first_token"] = first_token
        if self.extra_files:
            files = self.extra_files({key: pack for each in ranks for key, pack in each.exported.items()})
            optional["files"] = extras.write(to.draft.folder, to.draft.token, files)
        data = self.encode_manifest(to.draft.token, plan, self._table, ranks, **optional)
        to.before_commit()
        to.draft.commit(data, to.is_being_read)
        return sum(each.bytes for each in ranks), sum(each.bytes_written for each in ranks)

    def encode_manifest(
        self, token: str, plan: LocalPlan, table: ArrayTable, ranks: list[Written], **optional: Any
    ) -> bytes:
        return manifest.encode_manifest(
            Manifest(
                token=token,
                time=time.time(),
                step=self.step,
                metadata=values.encode(self.metadata),
                metrics=values.encode(self.metrics),
                block=checksums.BLOCK,
                tree=plan.roots[""],
                internal=plan.roots.get(names.INTERNAL),
                arrays=table.arrays,
                layouts=table.layouts,
                indexes=[each.index_checksum for each in ranks],
                **optional,
            )
        )


def _check_same_step(steps: list[int | None]) -> None:
    if other := next((rank for rank, step in enumerate(steps) if step != steps[0]), 0):
        raise CheckpointError(
            f"Process 0 is saving step {steps[0]}, and process {other} step {steps[other]}; nothing was saved. "
            "Call save on every process, with the same step, force and names of metrics."
        )
