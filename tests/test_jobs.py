"""Real jobs on loopback. The scenarios, and most of the assertions, are in jobs/."""

import json
import re
import signal
import subprocess
import warnings

import jax
import numpy as np
import pytest
import torch
from jobs.torch_model import after, plain, stage, state_of, train_stage, whole
from safetensors.torch import load_file
from support import ROOT, assert_same, python

import midrun
from bench import launch

pytestmark = pytest.mark.processes

TORCH, JAX, DATA = (ROOT / f"tests/jobs/{name}_job.py" for name in ("torch", "jax", "data"))

ANY_FRAMEWORK = [
    "each_gets_its_own_back",
    "replicas_split_the_writing",
    "one_saves_alone",
    "a_whole_run",
    "a_key_that_only_one_has",
    "from_one_process_to_many",
    "messages_of_any_size",
    "a_failure_in_one_commits_nothing",
    "storage_must_be_shared",
    "on_a_file_system_that_caches_misses",
    "an_exception_reaches_the_others_at_once",
    "damage_that_one_reads",
    "a_mismatch_in_one_changes_none",
    "a_call_that_is_not_due_never_waits",
    "all_agree_on_the_clock",
    "all_agree_on_a_share",
    "operating_a_run",
    "a_step_that_cannot_be_slimmed_stops_no_rank",
    "preempted,SIGTERM",
    "preempted,SIGUSR1",
    "no_key_is_left_behind",
    "a_local_tier",
]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests'}", prepend=":")


def run(script, count, folder, *scenarios, passes=True, options=(), torchrun=False):
    """The job's output."""
    if script == TORCH or torchrun:
        command, environment = launch.torchrun(count, script, folder, *scenarios, options=options)
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as job:
            try:
                text, _ = job.communicate(timeout=200)
            finally:
                job.terminate()  # unlike a kill, this takes the workers along
        results = [(job.returncode, text)]
    else:
        results = launch.side_by_side(count, script, folder, *scenarios)
    output = "\n".join(text for _, text in results)
    assert all(status == 0 for status, _ in results) == passes, output
    assert not passes or len(re.findall(r"^\d: passed", output, re.M)) == count * len(scenarios), output
    return output


@pytest.mark.parametrize(
    ("script", "count", "scenarios"),
    [
        (
            TORCH,
            2,
            [
                *ANY_FRAMEWORK,
                "a_sharded_model_on_meta",
                "hidden_gradients_are_pointed_out",
                "what_is_refused",
                "recompute_changes_nothing",
                "all_ranks_get_one_plan",
                "cheap_saves",
                "reads_only_its_own_blocks",
            ],
        ),
        (TORCH, 4, [*ANY_FRAMEWORK, "every_placement", "replicas_that_differ", "ddp_writes_one_copy"]),
        (JAX, 2, ["made_before_the_job", *ANY_FRAMEWORK, "global_and_local_arrays"]),
    ],
    ids=["torch-2", "torch-4", "jax-2"],
)
def test_scenarios(tmp_path, script, count, scenarios):
    run(script, count, tmp_path, *scenarios)


@pytest.mark.long
@pytest.mark.parametrize("torchrun", [False, True], ids=["jax", "torch"])
def test_data_on_4_hosts_then_2_then_4_gives_each_sample_once(tmp_path, torchrun):
    ways = ["state"] if torchrun else ["orbax", "checkpointer", "state"]
    for step, count in enumerate([4, 2, 4], 1):
        scenarios = [f"four_shards,{way},{step}" for way in ways]
        scenarios += [f"two_shards,{way},{step - 1}" for way in ways if step > 1]
        scenarios += [f"each_case,{way}" for way in ways if count == 2]
        scenarios += [f"distributed_sampler,torch,{step}"] * torchrun
        run(DATA, count, tmp_path, *scenarios, torchrun=torchrun)
    seen = {}
    for log in tmp_path.glob("*.log"):
        lines = map(json.loads, log.read_text().splitlines())
        seen.setdefault(log.name.rsplit(".", 2)[0], []).extend(n for line in lines for n in line)
    assert len(seen) == 5 * len(ways) + torchrun
    # `DistributedSampler` pads what is left to a multiple of the count; here that takes nothing.
    assert {case: sorted(samples) for case, samples in seen.items()} == {case: list(range(96)) for case in seen}


def test_ddp_and_pipeline_stages_on_4_processes(tmp_path):
    scenarios = ["ddp_resumes_exactly", "ddp_after_resume_is_refused", "what_is_no_pipeline_stays_per_process"]
    scenarios += ["a_stage_whose_optimizer_lacks_a_layer"]
    run(TORCH, 4, tmp_path, *scenarios, "stages_are_split_another_way", "stages_as_state_dicts_and_sharded")
    folder = tmp_path / "stages_are_split_another_way"
    with pytest.warns(UserWarning, match="process 0|saved by 4 processes"):
        state, step = midrun.Checkpointer(folder).resume(stage(range(8), seed=9))
    assert_same(train_stage(state), after(step + 1, range(8)))
    midrun.convert(folder, tmp_path / "model.safetensors", select="model")
    assert_same(
        dict(sorted(load_file(tmp_path / "model.safetensors").items())), dict(sorted(after(5, range(8)).items()))
    )
    listed = list(midrun.load(folder)["opt"]["param_groups"][0]["params"])
    assert listed == sorted(listed, key=lambda name: name.rpartition(".")[0])
    with pytest.raises(midrun.UnsupportedState, match="by position"):
        midrun.convert(folder, tmp_path / "all.pt")
    assert list(midrun.load(folder, {"model": stage([0, 1])["model"]})["model"]) == ["layer0", "layer1"]
    with pytest.raises(midrun.StateMismatch, match="layer7.weight +not in the target"):
        midrun.load(folder, {"model": stage(range(7))["model"]})
    whole_model = stage(range(8))["model"].state_dict()
    for key in ("sharded", "dict"):
        loaded = midrun.load(tmp_path / "stages_as_state_dicts_and_sharded", {key: stage(range(8), 5)["model"]})[key]
        assert_same(loaded.state_dict(), whole_model)


def test_an_uncaught_exception_reaches_the_others(tmp_path):
    results = launch.side_by_side(2, JAX, tmp_path, "an_uncaught_exception")
    assert "In process 1: ZeroDivisionError" in results[0][1], results


def test_two_processes_and_a_bucket(tmp_path, url):
    run(JAX, 2, tmp_path, f"in_a_bucket,{url}")


@pytest.mark.parametrize(
    ("script", "kind"), [(TORCH, "ddp"), (TORCH, "fsdp"), (JAX, "jax")], ids=["ddp", "fsdp", "jax"]
)
def test_killed_and_resumed_ends_with_the_same_bits(tmp_path, script, kind):
    first = run(script, 2, tmp_path, f"train,{kind},unbroken", f"train,{kind},killed", passes=False)
    second = run(script, 2, tmp_path, f"train,{kind},resumed")
    assert re.findall(r"resumed from (\d+)", second) in (["6", "6"], ["9", "9"])
    digests = [sorted(re.findall(r"^(\d): \w+ digest (\w+)", output, re.M)) for output in (first, second)]
    assert len(digests[0]) == 2 and digests[0] == digests[1]


@pytest.mark.long
def test_torch_on_4_then_2_then_3_processes_and_on_1(tmp_path):
    kinds = ["ddp", "fsdp", "hsdp", "tp"]
    run(TORCH, 4, tmp_path, *(f"reshard,{kind}" for kind in kinds))
    run(TORCH, 2, tmp_path, *(f"reshard,{kind},4" for kind in kinds), "reshard,tp,4,ddp", "reshard,ddp,4,tp")
    run(TORCH, 3, tmp_path, "reshard,ddp,2", "reshard,fsdp,2", "reshard,hsdp,2,ddp")
    mesh = jax.make_mesh((2, 4), ("a", "b"))
    sharding = jax.NamedSharding(mesh, jax.P("b", "a"))
    for kind in kinds:
        folder, truth = tmp_path / f"reshard-{kind}-4", torch.load(tmp_path / f"reshard-{kind}-4.truth")
        with pytest.warns(UserWarning, match="saved by 4 processes, and there are 1"):
            assert_same(whole(midrun.Checkpointer(folder).resume(state_of(plain(7), 7))[0]), truth)
        with warnings.catch_warnings(action="error"):
            assert_same(whole(midrun.load(folder, state_of(plain(7), 7))), truth)
        shapes = {"model": {"0.weight": jax.ShapeDtypeStruct((8, 6), "float32", sharding=sharding)}}
        weight = midrun.load(folder, shapes, allow_unused="**")["model"]["0.weight"]
        assert weight.sharding == sharding
        assert_same(np.asarray(weight), truth["0.weight"].numpy())
    code = "import sys, midrun; print(midrun.load(sys.argv[1])['model']['5.weight'].tolist(), 'torch' in sys.modules)"
    assert python(code, folder).stdout.strip() == f"{truth['5.weight'].tolist()} False"


def test_jax_on_4_then_2_then_3_processes_and_on_1(tmp_path):
    run(JAX, 4, tmp_path, "reshard,jax", "each_gets_its_own_back")
    run(JAX, 2, tmp_path, "reshard,jax,4")
    run(JAX, 3, tmp_path, "reshard,jax,2")
    assert_same(midrun.load(tmp_path / "reshard-jax-4")["arrays"], [np.arange(288, dtype="f4").reshape(24, 12)] * 6)

    # Any other per-process leaf is an error, until the user says what to do.
    (tmp_path / "run").mkdir()
    folder = (tmp_path / "each_gets_its_own_back").rename(tmp_path / "run/step-00000001")
    target = midrun.load(folder) | {"pairs": np.zeros(50_000, int)}
    with pytest.raises(midrun.StateMismatch, match=r"(?s)values/own +differs among the 4 processes.*allow_missing"):
        midrun.Checkpointer(folder.parent).resume(target)
    target["arrays"]["same"][:] = 0
    state, _ = midrun.Checkpointer(folder.parent).resume(target, allow_missing="**")
    assert state["arrays"]["same"].all() and not state["pairs"].any()


@pytest.mark.parametrize(
    ("script", "victim", "message"),
    [
        (TORCH, 1, "after [23] s: .*process 1 of 3 gave no answer within 2 s"),
        (TORCH, 0, "after [0-2] s: .*process 0"),
        (JAX, 1, "after [23] s: .*process 1 of 3 gave no answer within 2 s"),
    ],
    ids=["torch", "torch-first", "jax"],
)
def test_a_process_killed_during_a_save(tmp_path, script, victim, message):
    results = launch.side_by_side(3, script, tmp_path, f"killed_during_a_save,{victim}")
    assert results.pop(victim)[0] == -signal.SIGKILL
    assert all(re.search(message, output) for _, output in results), results
    folder = tmp_path / f"killed_during_a_save-{victim}"
    with midrun.Checkpointer(folder) as ckpt:
        assert ckpt.steps() == [1] and midrun.load(folder)["n"] == 1
        ckpt.save(2, 2)
    assert len(list((folder / "step-00000002").iterdir())) == 3


@pytest.mark.newest  # `list_keys`
def test_keys_from_before_a_restart_are_not_believed(tmp_path):
    run(TORCH, 2, tmp_path, "restarted", options=["--max-restarts", "1"])
    assert midrun.Checkpointer(tmp_path / "restarted").steps() == [1, 2]


def test_sigterm_to_torchrun_saves_a_step_though_it_reaches_the_loaders_workers_too(tmp_path):
    command, environment = launch.torchrun(2, TORCH, tmp_path, "until_preempted")
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        assert any("running" in line for line in job.stdout)
        job.terminate()
        _, errors = job.communicate(timeout=100)
    assert job.returncode != 0 and "DataLoader worker" not in errors, errors
    assert midrun.load(tmp_path / "until_preempted")["n"] >= 5


SINGLE = """
    import multiprocessing, os, signal, sys, time, midrun
    with midrun.Checkpointer(sys.argv[1], every=100, preemption=True) as ckpt:
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))
        child.start(), time.sleep(0.2), child.terminate(), child.join()
        print(child.exitcode, flush=True)
        for step in range(1, 10):
            ckpt.save(step, step)
            if step == int(sys.argv[2]):
                os.kill(os.getpid(), signal.SIGTERM)
    print("went on")
"""


def test_a_single_process_saves_at_its_next_call_and_exits_with_an_error(path):
    assert python(SINGLE, path, 4, status=143).stdout == "-15\n"
    assert midrun.Checkpointer(path).steps() == [5]


def test_a_signal_after_the_last_call_is_not_swallowed(path):
    assert "went on" not in python(SINGLE, path, 9, status=-signal.SIGTERM).stdout


def test_a_preemption_outlasts_a_failed_save(path):
    with pytest.raises(midrun.Preempted), midrun.Checkpointer(path, every=100, preemption=True) as ckpt:
        signal.raise_signal(signal.SIGUSR1)
        with pytest.raises(midrun.UnsupportedState):
            ckpt.save(1, print)
        ckpt.save(2, 2)
    assert ckpt.steps() == [2]


def test_close_gives_the_handlers_back(path):
    before = signal.getsignal(signal.SIGUSR1)
    with midrun.Checkpointer(path, preemption=True):
        assert signal.getsignal(signal.SIGUSR1) != before
    assert signal.getsignal(signal.SIGUSR1) == before
