"""A save by many processes, acted out in one: the real plan, messages, packs, commit and reader, with tiny arrays."""

import time
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
from msgspec import msgpack

from midrun._array.info import ArrayInfo
from midrun._array.views import NumpyView
from midrun._checkpoint.collector import collector_paused
from midrun._checkpoint.save import Save
from midrun._distributed.collective import Collective
from midrun._io import planner, tree, write
from midrun._io.formats.native.commit import Draft
from midrun._io.formats.native.source import open_native
from midrun._io.snapshot import Snapshot
from midrun._io.storage import folder_at
from midrun._io.storage.files import FileReader
from midrun._io.storage.local import LocalFolder

WIDTHS = 20  # different shapes


def holding(number):
    """Eight in ten arrays are sharded, one is replicated, and one differs between processes."""
    return {8: "replicated", 9: "own"}.get(number % 10, "sharded")


def part(number, process, processes):
    """The array's shape, and the box and values that the process has."""
    width, kind = 1 + number % WIDTHS, holding(number)
    if kind == "sharded":
        return (processes, width), (range(process, process + 1), range(width)), np.full((1, width), process, "f4")
    return (width,), None, np.full(width, process if kind == "own" else -1, "f4")


def snapshot_of(process, processes, arrays):
    snapshot, items = Snapshot(), {}
    for number in range(arrays):
        (shape, slice_, values), name = part(number, process, processes), f"model.layers.{number}.weight"
        view = NumpyView(values, slice_)
        items[name] = snapshot.add(name, ArrayInfo("float32", shape, "numpy"), [view], "sharded" if slice_ else "local")
    snapshot.tree = tree.Branch("dict", items)
    snapshot.seal()
    return snapshot


def simulate(path, processes, arrays):
    """Seconds and bytes, for the committing process and for a reading one."""
    folder, figures = folder_at(path), Counter()
    draft = Draft(folder, replace=False)
    with collector_paused():
        snapshots = [snapshot_of(process, processes, arrays) for process in range(processes)]
        first = msgpack.decode(msgpack.encode(planner.summarize(snapshots[0])), type=planner.StateSummary)
        messages = [msgpack.encode(planner.report(snapshot, first)) for snapshot in snapshots]
        figures["bytes that process 0 receives"] = sum(map(len, messages))

        start = time.perf_counter()
        draft.begin()
        plan = planner.GlobalPlan(first, [msgpack.decode(message, type=planner.RankReport) for message in messages])
        answers = [msgpack.encode(each) for each in plan.assignments]
        figures["seconds to plan and commit"] += time.perf_counter() - start
        figures["bytes that another process receives"] = sum(
            map(len, [answers[-1], msgpack.encode([first, plan.per_rank])])
        )

        written = []
        while snapshots:
            process = len(written)
            assignment = msgpack.decode(answers[process], type=planner.Assignment)
            local = planner.local_plan(snapshots.pop(0), plan.per_rank, assignment, process)
            packs = [(pack, None) for pack in local.packs]
            written.append(write.write_rank(folder, draft.token, process, local, packs)[0])
            if process == 0:
                first_plan = local

        start = time.perf_counter()
        draft.commit(Save(Collective("")).encode_manifest(draft.token, first_plan, plan.table(), written))
        figures["seconds to plan and commit"] += time.perf_counter() - start
    figures["bytes of the manifest"] = (Path(path) / "manifest.json").stat().st_size
    _restore(folder, processes, arrays, figures)
    return figures


def _restore(folder, processes, arrays, figures):
    def counting(real):
        def call(self, *args):
            result = real(self, *args)
            figures["bytes that a process reads"] += result if isinstance(result, int) else len(result)
            return result

        return call

    process = processes - 1
    expected = [part(number, process, processes) for number in range(arrays)]
    views = [NumpyView(np.zeros_like(values), slice_) for _, slice_, values in expected]
    with (
        mock.patch.object(LocalFolder, "read", counting(LocalFolder.read)),
        mock.patch.object(FileReader, "_read_once", counting(FileReader._read_once)),
    ):
        start = time.perf_counter()
        source = open_native(folder, chosen=process)
        plan = source.plan_read()
        for (name, array), view in zip(tree.leaves(source.tree), views, strict=True):
            plan.add(name, array, [view], "float32")
        plan.check_files()
        figures["seconds to plan a read"] = time.perf_counter() - start
        plan.run()
    assert all(np.array_equal(view.array, values) for view, (*_, values) in zip(views, expected, strict=True))
