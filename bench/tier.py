"""The stall of a save to a local tier, while a slow store takes the uploads."""

import statistics
import threading
import time
from contextlib import contextmanager
from unittest import mock

import midrun
from bench import workloads
from midrun._io.storage.folder import Upload
from midrun._io.storage.local import LocalFolder

SLOWER = 20


@contextmanager
def throttled(folder, bytes_per_second):
    """A folder stands in for the store, since a server would take its CPU time from the same cores."""
    real, lock = LocalFolder.write_all, threading.Lock()

    def slowed(upload):
        def chunks(scratch):
            for chunk in upload.chunks(scratch):
                with lock:
                    time.sleep(chunk[1] / bytes_per_second)
                yield chunk

        return Upload(upload.name, upload.size, chunks, steady=upload.steady)

    def write_all(self, uploads):
        real(self, [slowed(each) for each in uploads] if self.path.startswith(str(folder)) else uploads)

    with mock.patch.object(LocalFolder, "write_all", write_all):
        yield


def measure(folder, rounds):
    """Median seconds of a stall. Between saves the loop sleeps, as while an accelerator works."""
    state, written = workloads.tensors("gpt2"), []
    with midrun.Checkpointer(folder / "plain", keep=1, on_saved=written.append) as ckpt:
        for step in range(4):
            ckpt.save(step, state)
    seconds = statistics.median(each.write_seconds for each in written[1:])
    runs = {
        "No store": midrun.Checkpointer(folder / "plain-2", keep=1),
        "Local tier": midrun.Checkpointer(folder / "store", local=folder / "local", keep=1),
    }
    stalls, step = {name: [] for name in runs}, 0
    with throttled(folder / "store", written[0].bytes / seconds / SLOWER):
        for _ in range(rounds):
            for name, ckpt in runs.items():
                for number in range(5):
                    start = time.perf_counter()
                    ckpt.save(step := step + 1, state)
                    stalls[name] += [time.perf_counter() - start] * bool(number)  # by then an upload is under way
                    time.sleep(3 * seconds)
                ckpt.wait()
    for ckpt in runs.values():
        ckpt.close()
    assert workloads.equal(midrun.load(folder / "store"), state)
    return {name: statistics.median(each) for name, each in stalls.items()} | {
        "Writing one step locally, in the background": seconds
    }
