"""Jobs too large to start, and what they cost as they grow, in counts. `make bench` has the seconds."""

import sys

from bench import scale
from midrun._io import planner


def test_no_step_grows_faster_than_the_job(tmp_path):
    def cost(processes):
        lines = 0

        def count(frame, event, argument):
            nonlocal lines
            lines += 1
            return count

        sys.settrace(count)
        try:
            figures = scale.simulate(tmp_path / str(processes), processes, 40)
        finally:
            sys.settrace(None)
        return dict(figures) | {"lines run by all": lines}

    small, large = cost(32), cost(128)
    growth = {key: large[key] / small[key] for key in small}
    assert 3 < growth["lines run by all"] < 4.1
    assert growth["bytes that process 0 receives"] < 4.1 and growth["bytes of the manifest"] < 4.1
    assert growth["bytes that another process receives"] < 1.1
    # Apart from the manifest, which has a checksum and a cut for each process.
    beside = [each["bytes that a process reads"] - each["bytes of the manifest"] for each in (small, large)]
    assert beside[1] < 1.1 * beside[0]


def test_replicas_that_differ_are_never_mixed():
    replicas = ["xp", "yp", "zq", "xp"]
    entry = planner.ArrayKey("w", "uint8", (2,), "numpy", None)
    held = planner._AllCopies(entry, [planner._Run(list(range(8)), 0, [(0, 1), (1, 2)] * 4, "".join(replicas))])
    versions = planner._versions(held, planner._tiling(held)[1])
    found = {"".join(held.digests[places[0]] for places in copies): owners for copies, owners in versions}
    assert found == {"xp": [0, 1, 6, 7], "yp": [2, 3], "zq": [4, 5]}
