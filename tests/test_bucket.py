"""What only a bucket can do wrong."""

from pathlib import Path

import numpy as np
import pytest
from support import assert_same, make_run, numbered, python, resumed

import midrun
from bench import seaweed
from midrun._io import snapshot
from midrun._io.storage import bucket, folder_at


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_commit_that_is_carried_out_and_answered_with_an_error(url, proxy, overwrite):
    if overwrite:
        midrun.save(url, numbered(0))
    commits = []

    def meddle(request):
        if request.command == "PUT" and request.path.endswith("manifest.json"):
            commits.append(request)
            return 500 if len(commits) == 1 else None

    proxy.meddle = meddle
    midrun.save(url, numbered(1), overwrite=overwrite)
    assert len(commits) == 2 and midrun.load(url)["n"] == 1


def test_a_slice_is_one_ranged_read(url, proxy):
    midrun.save(url, {"w": np.arange(3_000_000)})
    ranges = []
    proxy.meddle = lambda request: ranges.append(request.headers["Range"]) if "Range" in request.headers else None
    assert midrun.open(url)["w"][2_000_000] == 2_000_000
    spans = [int(last) + 1 - int(first) for first, last in (text[6:].split("-") for text in ranges)]
    assert sorted(spans) == [4096, 1 << 20]


def test_a_replacement_needs_the_version_that_it_began_with(url):
    folder = folder_at(url)
    folder.write("marker", b""), folder.write("name", b"1")
    version = folder.version("name")
    folder.write("name", b"2")
    with pytest.raises(FileExistsError):
        folder.publish("marker", "name", b"3", version)


def test_a_server_that_goes_away_in_mid_save(server, monkeypatch):
    with seaweed.Server() as own:
        monkeypatch.setenv("AWS_ENDPOINT_URL", own.environment["AWS_ENDPOINT_URL"])
        url, real = f"s3://{seaweed.BUCKET}/run", snapshot.PackPlan._chunks
        make_run(url, [1])

        def chunks(*args):
            for number, chunk in enumerate(real(*args)):
                if number == 10:
                    own.kill()
                yield chunk

        monkeypatch.setattr(snapshot.PackPlan, "_chunks", chunks)
        ckpt = midrun.Checkpointer(url, timeout=1)
        ckpt.save(2, {"w": np.ones(5_000_000)})
        with pytest.raises(midrun.CheckpointError, match=r"save step 2 in s3.*Earlier steps are intact.*server is up"):
            ckpt.close()
        own.start()
        assert resumed(url) == 1


def test_a_failing_source_is_not_taken_for_the_end_of_the_data(url, monkeypatch):
    real = snapshot.PackPlan.export
    monkeypatch.setattr(snapshot.PackPlan, "export", lambda s, start, out: real(s, start, out) or start < 2e7 or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        midrun.save(url, np.ones(5_000_000))
    assert folder_at(url).list() == []


def test_going_back_past_a_pack_too_large_to_copy(url, monkeypatch):
    monkeypatch.setattr(bucket, "_LARGEST_COPY", 100)
    make_run(url, [1, 2])
    with midrun.Checkpointer(url) as ckpt:
        ckpt.resume(numbered(0), step=1), ckpt.save(3, numbered(3))
    [aside] = [name for name in folder_at(url).list() if name.startswith("abandoned")]
    assert_same(midrun.load(f"{url}/{aside}"), numbered(2))


def test_a_wrong_bucket_or_key_is_never_taken_for_a_fresh_run(url, monkeypatch):
    with pytest.raises(midrun.CheckpointError, match="bucket of s3://no-such-bucket/run does not exist"):
        midrun.Checkpointer("s3://no-such-bucket/run").resume({})
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-dummy")
    with pytest.raises(midrun.CheckpointError, match="Check the credentials") as caught:
        midrun.Checkpointer(url).resume({})
    assert "wrong-dummy" not in str(caught.value)


@pytest.mark.parametrize(
    ("given", "message"),
    [(Path("s3://a/b"), "lost a slash"), ("s3://", "not of the form"), ("s3://a/b//c", "not of the form")],
)
def test_a_malformed_url(given, message):
    with pytest.raises(ValueError, match=message):
        midrun.save(given, 1)


@pytest.mark.processes
def test_without_the_extra():
    code = "import sys, midrun; sys.modules['obstore'] = None; midrun.load('s3://a/b')"
    assert "extra `cloud`" in python(code, status=1).stderr


def test_a_forked_child_gets_an_error_instead_of_a_hang(url):
    code = """
        import multiprocessing, sys, midrun
        midrun.save(sys.argv[1], 1)
        multiprocessing.get_context("fork").Process(target=midrun.load, args=(sys.argv[1],)).start()
    """
    assert "spawn method" in python(code, url).stderr


def test_a_takeover_between_the_last_check_and_the_commit_loses_nothing(url, monkeypatch):
    make_run(url, [1])
    real, heir = bucket.Bucket.size, midrun.Checkpointer(url)

    def size(folder, name):
        found = real(folder, name)
        if name.endswith(".pending"):
            monkeypatch.setattr(bucket.Bucket, "size", real)
            heir.resume(numbered(0))
            assert not heir.save(1, numbered(1), force=True)
        return found

    with pytest.raises(FileExistsError), midrun.Checkpointer(url) as ckpt:
        ckpt.resume(numbered(0))
        monkeypatch.setattr(bucket.Bucket, "size", size)
        ckpt.save(1, numbered(7), force=True)
    heir.save(2, numbered(2)), heir.close()
    assert midrun.load(url, step=1)["n"] in (1, 7) and len(folder_at(f"{url}/step-00000001").list()) == 3
