"""A store that throttles, drops or cuts its answers; and how many requests it gets."""

import collections
import shutil
import socket
import threading
import time

import numpy as np
import pytest
from proxy import error
from support import assert_same, make_run, numbered, read_manifest, resumed, write_manifest

import midrun
from midrun._io import snapshot
from midrun._io.storage import connection, folder_at

LARGE = {"w": np.arange(3_000_000)}


def test_a_30_second_outage_in_mid_save_costs_only_time(url, proxy, monkeypatch):
    monkeypatch.setattr(snapshot, "PACK_BYTES", 1 << 20)
    state, down = LARGE | {"small": np.ones(200_000)}, []

    def intercept(request):
        if "partNumber=2" in request.path and not down:
            down.append(time.monotonic())
        if down and (waited := time.monotonic() - down[0]) < 30:
            return "drop" if waited < 15 else error(503, "SlowDown")

    proxy.intercept = intercept
    with midrun.Checkpointer(url, every=100, timeout=40) as ckpt:
        ckpt.resume(state)
        ckpt.save(100, state)
        while not down:
            time.sleep(0.01)
        assert not any(ckpt.save(step, state) for step in range(101, 200))
        assert time.monotonic() - down[0] < 30  # training has gone on
        assert ckpt.save(200, state)
        assert time.monotonic() - down[0] >= 30
    assert ckpt.steps() == [100, 200]
    assert_same(midrun.load(url, step=100), state)


@pytest.mark.parametrize(("state", "failure"), [(LARGE, "Error uploading"), (numbered(2), "Error performing PUT")])
def test_a_server_that_freezes_in_mid_save(url, proxy, caplog, state, failure):
    make_run(url, [1])
    frozen, thawed = threading.Event(), threading.Event()

    def intercept(request):
        if request.command == "PUT" and ".safetensors" in request.path:
            frozen.set()
        if frozen.is_set() and not thawed.is_set():
            thawed.wait(100)
            return "drop"

    proxy.intercept = intercept
    ckpt, started = midrun.Checkpointer(url, timeout=2), time.monotonic()
    try:
        ckpt.save(2, state)
        with pytest.raises(midrun.CheckpointError, match=rf"{failure} \S+\.safetensors .*did not answer") as caught:
            ckpt.close()
    finally:
        thawed.set()
    assert time.monotonic() - started < 45  # about 7 s; with no limit on a stall it is minutes
    assert "DELETE" not in str(caught.value)
    assert ".safetensors has had no answer" in caplog.text
    assert resumed(url) == 1


@pytest.mark.parametrize("state", [LARGE, numbered(1)], ids=["in parts", "in one request"])
def test_an_upload_that_is_slower_than_the_timeout_is_not_failed(url, proxy, state):
    # To the client, a body that takes long to arrive is an answer that takes long to come.
    proxy.intercept = lambda request: time.sleep(2.5 * (request.command == "PUT" and ".safetensors" in request.path))
    with midrun.Checkpointer(url, timeout=2) as ckpt:
        ckpt.save(1, state)
    assert_same(midrun.load(url), state)


def test_a_mistyped_port_is_named_as_a_refused_connection(monkeypatch):
    with socket.socket() as unused:  # bound, so that nothing else can listen there
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(midrun.CheckpointError, match="Connection refused.*endpoint is right") as caught:
            midrun.Checkpointer("s3://bucket/run", timeout=0.5).steps()
    assert "retries" not in str(caught.value) and "retry_timeout" not in str(caught.value)


@pytest.fixture
def outlasts_obstore(monkeypatch):
    """Then any outage is one that obstore's own retries do not cover."""
    monkeypatch.setattr(connection, "_OBSTORE_RETRY", 0.001)
    monkeypatch.setattr(connection, "_OBSTORE_RETRY_MULTIPART", 0.001)


def test_each_kind_of_request_is_tried_again(url, proxy, outlasts_obstore, caplog):
    failed = set()

    def intercept(request):
        kind = request.command, request.path.partition("=")[0].rpartition(".")[2], "Range" in request.headers
        if kind not in failed:
            failed.add(kind)
            return error(503, "SlowDown") if len(failed) % 2 else "drop"

    proxy.intercept = intercept
    with midrun.Checkpointer(url, keep=1) as ckpt:
        ckpt.resume(LARGE), ckpt.save(1, LARGE), ckpt.save(2, LARGE)
    assert_same(midrun.load(url), LARGE)
    assert ckpt.steps() == [2] and len(failed) > 10 and "is tried again for up to 600 s" in caplog.text


def test_the_first_save_does_not_wait_for_a_store_that_is_down(url, proxy, outlasts_obstore):
    with midrun.Checkpointer(url, timeout=20) as ckpt:
        ckpt.resume(numbered(0))
        proxy.intercept = lambda request: "drop"
        assert ckpt.save(1, numbered(1))
        proxy.intercept = lambda request: None
    assert resumed(url) == 1


@pytest.mark.parametrize("which", ["list-type", "manifest.json", "safetensors"])
def test_an_answer_that_is_cut_in_mid_body(url, proxy, which):
    make_run(url, [1])
    cut = []
    proxy.cuts = lambda request: (
        request.command == "GET" and which in request.path and len(cut) < 2 and not cut.append(1)
    )
    assert resumed(url) == 1 and len(cut) == 2


def test_a_conflict_of_conditional_requests_is_no_other_writer(url, proxy):
    answers = [error(409, "ConditionalRequestConflict")] * 2
    proxy.intercept = lambda request: answers.pop() if answers and "If-None-Match" in request.headers else None
    assert make_run(url, [1]) == [1] and not answers


def test_a_lasting_refusal_is_not_waited_out(url, proxy):
    proxy.intercept = lambda request: error(400, "InvalidRequest")
    with pytest.raises(midrun.CheckpointError, match="InvalidRequest"):
        midrun.load(url)
    assert len(proxy.requests) == 1


def lay_out(url, folder, count):
    """A run whose first step is the best. Each step is a copy of the first."""
    with midrun.Checkpointer(folder, keep_best=("loss", "min", 1)) as ckpt:
        ckpt.save(1, {"n": 0}, metrics={"loss": 0.0})
    first = folder / "step-00000001"
    fields = read_manifest(first)
    for step in range(2, count):
        shutil.copytree(first, folder / f"step-{step:08d}")
        write_manifest(
            folder / f"step-{step:08d}", fields | {"step": step, "metrics": {"dict": [["loss", float(step)]]}}
        )
    with midrun.Checkpointer(folder, keep=count - 1, keep_best=("loss", "min", 1)) as ckpt:
        ckpt.resume({"n": 0})
        ckpt.save(count, {"n": 0}, metrics={"loss": 9.0})
    if url is not None:
        remote = folder_at(url)
        for file in filter(lambda file: file.is_file(), folder.rglob("*")):
            remote.write(str(file.relative_to(folder)), file.read_bytes())


def test_requests_do_not_grow_with_the_kept_steps(url, proxy, server, tmp_path, monkeypatch):
    def requests(count):
        with monkeypatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", server.environment["AWS_ENDPOINT_URL"])
            lay_out(f"{url}/{count}", tmp_path / str(count), count)
        counts = {}

        def note(name):
            first_pages = (each for each in proxy.requests if "continuation-token" not in each.path)
            counts[name] = collections.Counter(each.command for each in first_pages)
            proxy.requests.clear()

        options = {"keep": count, "keep_every": 1000, "keep_best": ("loss", "min", 1)}
        with midrun.Checkpointer(f"{url}/{count}", **options) as ckpt:
            assert ckpt.resume({"n": 0})[1] == count
            note("resume")
            for step in (1, 2, 3):
                ckpt.save(count + step, {"n": step}, metrics={"loss": 9.0}), ckpt.wait()
                note(f"save {step}")
        midrun.load(f"{url}/{count}"), note("load")
        midrun.load(f"{url}/{count}", step=4), note("load a step")
        assert ckpt.steps() == [1, *range(4, count + 4)]
        proxy.requests.clear()
        return counts

    assert requests(4) == requests(400)


def test_a_wrong_hint_of_the_metrics_deletes_no_best_step(path):
    lay_out(None, path, 5)
    (path / ".metrics.json").write_text('{"1": {"loss": 100}, "2": {"loss": -1}, "3": {"loss": -2}}')
    with midrun.Checkpointer(path, keep_best=("loss", "min", 1)) as ckpt:
        ckpt.resume({"n": 0}), ckpt.save(6, {"n": 0})
    assert ckpt.steps() == [1, 6]


def test_a_name_is_no_error_code(url, proxy):
    with pytest.raises(midrun.CheckpointNotFound):
        midrun.load(f"{url}/SlowDown-NoSuchBucket")
    assert len(proxy.requests) < 8


@pytest.mark.parametrize(
    ("options", "lost", "kept"), [({"keep": 2}, 2, [1, 3]), ({"keep_best": ("loss", "min", 2)}, 1, [2, 3, 4])]
)
def test_a_step_that_was_lost_meanwhile_stands_in_for_no_other(path, options, lost, kept):
    with midrun.Checkpointer(path, **options) as ckpt:
        for step in range(1, kept[-1] + 1):
            ckpt.save(step, numbered(step), metrics={"loss": step}), ckpt.wait()
            if step == kept[-1] - 1:
                (path / f"step-{lost:08d}" / "manifest.json").unlink()
    assert ckpt.steps() == kept
