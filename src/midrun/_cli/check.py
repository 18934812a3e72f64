"""`check`: whether a script resumes exactly. `resume_test.py` is its other half."""

import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from shutil import rmtree

from midrun._cli import resume_test
from midrun._errors import CheckpointError
from midrun._io import names

EXACT, INCONCLUSIVE = "exact", "inconclusive"
UNSTEADY, MISSING = "not deterministic", "state is missing"

_GLOBAL = f"{names.INTERNAL}/random/"
_ANY_STEP = "The kills may be at steps that `every` passes over, as a preemption's would be."
_RERUN = "Code between resume and the next batch, as at the top of an epoch, runs again after a restart."
_Steps = dict[int, dict[str, str]]  # by step and leaf, the digests of all processes


@dataclass
class Verdict:
    verdict: str
    message: str
    steps: list[int]
    first_difference: int | None = None
    leaves: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)


class ResumeCheck:
    def __init__(
        self, command: list[str], scratch: Path, ignored: Callable[[str], bool], tell: Callable[[str], None]
    ) -> None:
        self._command, self._scratch, self._ignored, self._tell = command, scratch, ignored, tell

    def run(self, limit: int) -> Verdict:
        straight = self._attempt("straight", [limit])
        steps = list(straight)
        left_out = {name for note in resume_test.notes(self._scratch / "straight") for name in note.left_out}
        verdict = self._judge(straight, steps)
        verdict.hints += [f"The script has a {name} that is not in its state." for name in sorted(left_out)]
        return verdict

    def _judge(self, straight: _Steps, steps: list[int]) -> Verdict:
        if len(steps) < 3:
            why = f"the script saved {len(steps)} steps with a Checkpointer, and it takes 3"
            return Verdict(INCONCLUSIVE, f"inconclusive: {why}.", steps)
        # In a row, so that they cannot both fall at the end of an accumulation.
        kills = [len(steps) // 3, len(steps) // 3 + 1]
        changed = self._differing(straight[steps[kills[0] - 1]], straight[steps[-1]])
        if not any(straight[steps[-1]].get(name, "").startswith("[") for name in changed):
            span = f"from step {steps[kills[0] - 1]} to {steps[-1]}"
            why = f"no saved array changed {span}. Does the state hold the live objects?"
            return Verdict(INCONCLUSIVE, f"inconclusive: {why}", steps)
        broken = self._attempt("broken", [*kills, len(steps)])
        after = " and ".join(str(steps[kill - 1]) for kill in kills)
        if (self._scratch / "broken" / resume_test.STARTED_OVER).exists():
            hint = "Use the same folder at each start, call resume, and count on from the step that it returns."
            return Verdict(
                MISSING, "state is missing: after a kill, the script starts over.", steps, steps[0], [], [hint]
            )
        if (step := self._first_difference(straight, broken)) is None:
            hints = [
                f"{name} differs after a resume, though nothing that is saved does in these steps."
                for name in self._attributes(straight, broken, straight, steps[-1])[:5]
            ]
            return Verdict(
                EXACT, f"exact over steps {steps[0]} to {steps[-1]}, with kills after {after}.", steps, hints=hints
            )
        again = broken if step <= steps[kills[0] - 1] else self._attempt("again", [len(steps)])
        if (early := self._first_difference(straight, again)) is not None:
            leaves = self._differing(straight.get(early, {}), again.get(early, {}))
            message = f"this script is not deterministic even without a restart: two runs differ at step {early}."
            return Verdict(UNSTEADY, message, steps, early, leaves, _unseeded(straight, again))
        if step not in straight or step not in broken:
            hint = (
                "Count on from the step that resume returns, and end the loop by that count or by the data's position."
            )
            return Verdict(
                MISSING,
                f"state is missing: with kills after {after}, only one run has step {step}.",
                steps,
                step,
                [],
                [hint],
            )
        causes = self._attributes(straight, broken, again, step)
        leaves = causes + self._differing(straight[step], broken[step])
        hint = "Whatever the loop reads and changes belongs in the state: a data position, a generator, a counter."
        if any(name.rpartition("/")[2] in ("lr", "learning_rate") for name in leaves):
            hint = "The learning rate differs: put the scheduler in the state, or set the rate from the step."
        if causes:
            hint = f"{causes[0]} is the first value to differ, and it is not saved: put it in the state."
        return Verdict(
            MISSING,
            f"state is missing: with kills after {after}, step {step} differs.",
            steps,
            step,
            leaves,
            [hint, _RERUN, _ANY_STEP],
        )

    def _attempt(self, name: str, limits: list[int]) -> _Steps:
        """Start the script once for each limit, which counts the steps of all the starts."""
        root = self._scratch / name
        root.mkdir()
        for start, limit in enumerate(limits):
            self._tell(f"{'Resuming' if start else 'Running'} the script, up to {limit} steps")
            (root / resume_test.KILLED).unlink(missing_ok=True)
            last = max((note.step for note in resume_test.notes(root)), default="")
            settings = {resume_test.FOLDER: str(root), resume_test.LIMIT: str(limit), resume_test.KILLED_AT: str(last)}
            status = _launch(self._command, settings, root / "output")
            if (root / resume_test.STARTED_OVER).exists():
                break
            if status and not (root / resume_test.KILLED).exists():
                tail = "\n".join((root / "output").read_text(errors="replace").splitlines()[-25:])
                raise CheckpointError(
                    f"The script ended with status {status}{' after a resume' * bool(start)}:\n{tail}"
                )
        rmtree(root / "files", ignore_errors=True)
        steps: _Steps = {}
        for note in resume_test.notes(root):
            for leaf, digest in note.digests.items():
                step = steps.setdefault(note.step, {})
                step[leaf] = step.get(leaf, "") + digest
        return steps

    def _attributes(self, straight: _Steps, broken: _Steps, again: _Steps, last: int) -> list[str]:
        """Those that a resume changes, the earliest first; but no timers, which differ in any two runs."""
        found, unsteady = dict[str, None](), set[str]()
        for step in (step for step in sorted(straight.keys() & broken.keys() & again.keys()) if step <= last):
            for name in (name for name in straight[step] | broken[step] if name.startswith(resume_test.ATTRIBUTE)):
                if straight[step].get(name) != again[step].get(name):
                    unsteady.add(name)
                elif straight[step].get(name) != broken[step].get(name):
                    found[name] = None
        bare = (name.removeprefix(resume_test.ATTRIBUTE) for name in found if name not in unsteady)
        return [name for name in bare if not self._ignored(name)]

    def _first_difference(self, a: _Steps, b: _Steps) -> int | None:
        return next((n for n in sorted(a | b) if self._differing(a.get(n, {}), b.get(n, {}))), None)

    def _differing(self, a: dict[str, str], b: dict[str, str]) -> list[str]:
        """A global generator may be unseeded and unused; one that is used shows in the rest."""
        unequal = (name for name in a | b if a.get(name) != b.get(name) and not name.startswith(names.INTERNAL))
        # Plain values first: they tend to be the cause, and arrays the effect.
        return sorted(
            (name for name in unequal if not self._ignored(name)), key=lambda name: a.get(name, "")[:1] == "["
        )


def _unseeded(a: _Steps, b: _Steps) -> list[str]:
    def unlike(other: dict[str, str]) -> set[str]:
        return {
            name.split("/")[2]
            for name, each in a[min(a)].items()
            if name.startswith(_GLOBAL) and other.get(name) != each
        }

    used, unseeded = unlike(a[max(a)]), unlike(b.get(min(a), {}))
    hints = [f"The global generator of {name} is not seeded." for name in sorted(used & unseeded)]
    return hints or ["Look for an unseeded generator, a clock, threads, or a kernel that is not deterministic."]


def _launch(command: list[str], environment: dict[str, str], log: Path) -> int:
    with log.open("wb") as output:
        try:
            process = subprocess.Popen(
                command,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            raise ValueError(
                f"{command[0]} cannot be run: {error.strerror}. Write: midrun check -- python train.py"
            ) from None
    try:
        return process.wait()
    finally:
        process.terminate()  # after Ctrl-C; a launcher then ends its workers
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)  # the workers of its loaders
