"""Every call fails in turn, and the power goes before each. `make torture` also cuts it in every recovery."""

import functools
import random
import shutil
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pytest
from disk import FAULTS, Disk, lay_out
from support import TORTURE, assert_same

import midrun
from midrun._cli.main import app

pytestmark = pytest.mark.filterwarnings("ignore:midrun. starting from step 0")  # a cut between mkdir and the marker


def state(n):
    return {"frozen": np.arange(1200, dtype=np.float32), "w": np.full(1200, n, np.float32), "n": n}


def save(step, n, start=None, **options):
    def action(root):
        with midrun.Checkpointer(root / "runs/a", **options) as ckpt:
            ckpt.resume(state(0), step=start)
            ckpt.save(step, state(n), force=True)

    return action


def save_one(n):
    return lambda root: midrun.save(root / "one", state(n), overwrite=True)


def add_metrics(root):
    midrun.open(root / "runs/a").add_metrics({"a": 1, "b": 2})


def number_of(loaded):
    """Of a state that must be whole, or exactly what slimming leaves."""
    n = int(loaded["w"][0])
    assert_same(loaded, state(n) if "n" in loaded else {"w": state(n)["w"]})
    return n if "n" in loaded else f"slim {n}"


def view(root):
    """What a fresh process finds, by step. All of it must load whole."""
    found = {}
    with suppress(midrun.CheckpointNotFound):
        found["one"] = midrun.load(root / "one")
    ckpt = midrun.Checkpointer(root / "runs/a")
    found |= {step: midrun.load(root / "runs/a", step=step) for step in ckpt.steps()}
    metrics = {name: x for step in ckpt.steps() for name, x in midrun.open(root / "runs/a", step=step).metrics.items()}
    assert ckpt.resume(state(0))[1] == max(ckpt.steps(), default=0)
    return {key: number_of(each) for key, each in found.items()} | ({"metrics": metrics} if metrics else {})


class Scenario(NamedTuple):
    setup: list
    action: object
    views: list  # in turn; the last once the action has returned
    may_stop_at: int = -1  # or from this one on, after a failure that is only warned of


ONE, TWO, THREE = [save(1, 1)], [save(2, 2)], [save(n, n) for n in (1, 2, 3)]
SHARED = [save(n, n, share_unchanged=True, keep=1) for n in (1, 2)]
SCENARIOS = {
    "save": Scenario([], save_one(1), [{}, {"one": 1}]),
    "overwrite": Scenario([save_one(1)], save_one(2), [{"one": 1}, {"one": 2}]),
    "first step": Scenario([], save(1, 1), [{}, {1: 1}]),
    "same step": Scenario(ONE, save(1, 7), [{1: 1}, {1: 7}]),
    "retention": Scenario(ONE, save(2, 2, keep=1), [{1: 1}, {1: 1, 2: 2}, {2: 2}]),
    "sharing": Scenario(SHARED, save(3, 3, share_unchanged=True, keep=1), [{2: 2}, {2: 2, 3: 3}, {3: 3}]),
    "rollback": Scenario(THREE, save(2, 7, start=1), [{1: 1, 2: 2, 3: 3}, {1: 1}, {1: 1, 2: 7}]),
    "rollback past": Scenario(THREE, save(4, 4, start=2), [{1: 1, 2: 2, 3: 3}, {1: 1, 2: 2}, {1: 1, 2: 2, 4: 4}]),
    "slim": Scenario(TWO, save(3, 3, keep_every=2, slim="w"), [{2: 2}, {2: 2, 3: 3}, {2: "slim 2", 3: 3}], 1),
    "late metrics": Scenario(ONE, add_metrics, [{1: 1}, {1: 1, "metrics": {"a": 1, "b": 2}}]),
}


class Bench:
    def __init__(self, folder, scenario):
        self.folder, self.scenario, self.rng, self.views = folder, scenario, random.Random(0), {}
        root = self.fresh(())
        for action in scenario.setup:
            action(root)
        with Disk(root) as disk:
            self.start = next(disk.cuts(self.rng, 0))

    def fresh(self, tree, name="disk"):
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return lay_out(tree, self.folder / name)

    def view(self, tree):
        if tree not in self.views:
            self.views[tree] = view(self.fresh(tree, "after"))
        return self.views[tree]

    def cuts(self, start, action, **options):
        """The trees from cuts during the action, and from cuts once it has returned."""
        during, root = {}, self.fresh(start)
        with Disk(root, lambda disk: during.update(dict.fromkeys(disk.cuts(self.rng, 2))), **options) as disk:
            action(root)
        self.disk = disk
        return list(during), list(disk.cuts(self.rng, 4))

    def check_cuts(self, **options):
        during, after = self.cuts(self.start, self.scenario.action, **options)
        for tree in after:
            assert self.view(tree) == self.scenario.views[-1]
        for tree in during:
            assert self.view(tree) in self.scenario.views
        return during


@pytest.fixture(params=SCENARIOS)
def bench(request, tmp_path):
    return Bench(tmp_path, SCENARIOS[request.param])


def recover(root):
    save_one(99)(root) if (root / "one").exists() else save(99, 99)(root)


@pytest.mark.exhaustive
def test_a_power_cut_before_every_call_and_in_the_recovery(bench):
    trees = bench.check_cuts()
    assert all(each in map(bench.view, trees) for each in bench.scenario.views)
    for tree in trees if TORTURE else bench.rng.sample(trees, 2):
        before, (during, after) = bench.view(tree), bench.cuts(tree, recover)
        recovered = before | {"one" if "one" in dict(tree) else 99: 99}
        assert all(bench.view(each) in (before, recovered) for each in during)
        assert all(bench.view(each) == recovered for each in after)
        root = bench.folder / "disk"
        assert not [*root.rglob("*.pending"), *root.rglob("*.trash"), *root.rglob("rollback-*")]


@pytest.mark.exhaustive
@pytest.mark.filterwarnings(
    "ignore:midrun. this run has been trained on from"
)  # going back, tried again after a commit
@pytest.mark.filterwarnings("ignore:midrun. step 2 was not slimmed")
@pytest.mark.parametrize("fault", FAULTS)
def test_every_call_fails_in_turn(bench, fault):
    scenario, failures = bench.scenario, 0
    bench.cuts(bench.start, scenario.action)
    for number in range(bench.disk.calls):
        root, acknowledged = bench.fresh(bench.start), False
        with Disk(root, fail_at=number, fault=fault) as disk:
            with suppress(midrun.CheckpointError):
                scenario.action(root)
                acknowledged = True
            disk.fail_at, failures = None, failures + (not acknowledged)
            allowed = scenario.views[scenario.may_stop_at :] if acknowledged else scenario.views
            assert view(root) in allowed
            disk.look(root)
            worst = {next(disk.cuts(bench.rng, 0))}
            # With the fault gone the same save must work, and must not lean on what the first left unsynced.
            if TORTURE or (disk.failed, fault) == ("fsync", "I/O error"):
                disk.before_call = lambda disk, worst=worst: worst.update(disk.cuts(bench.rng, 0))
            scenario.action(root)
        assert all(bench.view(tree) in [*allowed, scenario.views[-1]] for tree in worst)
        final = bench.view(next(disk.cuts(bench.rng, 0)))
        assert any(final.items() >= each.items() for each in scenario.views[scenario.may_stop_at :])
    assert failures > 5


def test_the_checks_bite_when_an_fsync_is_removed(tmp_path):
    bench, missed = Bench(tmp_path, SCENARIOS["save"]), []
    bench.check_cuts()
    for number in range(syncs := len(bench.disk.sync_calls)):
        with suppress(AssertionError, midrun.CorruptCheckpoint):
            bench.check_cuts(ignores=functools.partial(int.__eq__, number))
            missed.append(number)
    assert (syncs, missed) == (8, [0])  # that of a folder that was there already


def again_on_the_same_checkpointer(root):
    with midrun.Checkpointer(root / "runs/a") as ckpt:
        ckpt.resume(state(0), step=1)
        for step in (4, 5):
            with suppress(midrun.CheckpointError):
                ckpt.save(step, state(step))
                ckpt.wait()


def then_prune(root):
    with suppress(midrun.CheckpointError):
        save(4, 4)(root)
    with suppress(midrun.CheckpointError):
        app(["prune", str(root / "runs/a"), "--keep", "1"], standalone_mode=False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("action", [again_on_the_same_checkpointer, then_prune])
def test_no_step_goes_on_the_word_of_a_commit_that_failed_to_sync(tmp_path, action):
    bench = Bench(tmp_path, Scenario(THREE, action, []))
    bench.cuts(bench.start, action)
    assert bench.disk.sync_calls
    for number in bench.disk.sync_calls[:10]:
        root, worst = bench.fresh(bench.start), set()
        with Disk(root, lambda disk, worst=worst: worst.add(next(disk.cuts(bench.rng, 0))), number, "I/O error"):
            action(root)
        for tree in worst:
            # Step 3 may go only for a later one, or by being set aside whole: by a note at first, and then moved.
            if max(bench.view(tree), default=0) < 3:
                copies = list(bench.fresh(tree, "after").glob("runs/a/*step-00000003*/manifest.json"))
                assert {number_of(midrun.load(each.parent)) for each in copies} == {3}
                assert bench.view(tree) == {1: 1}


@pytest.mark.exhaustive
@pytest.mark.parametrize(("start", "step"), [(3, 4), (1, 4), (1, 2)])
def test_the_same_checkpointer_can_try_a_failed_step_again(tmp_path, start, step):
    def twice(root):
        with midrun.Checkpointer(root / "runs/a") as ckpt:
            ckpt.resume(state(0), step=start)
            for n in (7, 8):
                with suppress(*[midrun.CheckpointError] * (n == 7)):
                    ckpt.save(step, state(n), force=True)
                    ckpt.wait()

    bench = Bench(tmp_path, Scenario(THREE, None, []))
    bench.cuts(bench.start, save(step, 7, start))
    assert bench.disk.sync_calls
    for number in bench.disk.sync_calls:
        with Disk(root := bench.fresh(bench.start), fail_at=number, fault="I/O error") as disk:
            twice(root)
        assert bench.view(next(disk.cuts(bench.rng, 0))) == {n: n for n in range(1, start + 1)} | {step: 8}
