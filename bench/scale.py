"""A save by many processes, acted out in one: the real plan, messages, packs, commit and reader, with tiny arrays."""

import time
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
from msgspec import msgpack

from midrun._array.info import ArrayInfo
from midrun._array.views import HostWindow
from midrun._io import planner, tree, write
from midrun._io.commit import Draft
from midrun._io.formats.native.manifest import Index
from midrun._io.formats.native.source import Reader
from midrun._io.read import ReadPlan
from midrun._io.snapshot import Snapshot
from midrun._io.storage import folder_at
from midrun._io.storage.files import FileReader
from midrun._io.storage.local import LocalFolder
from midrun._state import restore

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
        (shape, box, values), name = part(number, process, processes), f"model.layers.{number}.weight"
        window = HostWindow(values, box)
        items[name] = snapshot.add(name, ArrayInfo("float32", shape, "numpy"), [window], "sole" if box else "own")
    snapshot.tree = tree.Branch("dict", items)
    snapshot.seal()
    return snapshot


def simulate(path, processes, arrays):
    """Seconds and bytes, for the committing process and for a reading one."""
    folder, figures = folder_at(path), Counter()
    draft = Draft(folder, replace=False)
    with restore.collector_paused():
        snapshots = [snapshot_of(process, processes, arrays) for process in range(processes)]
        first = msgpack.decode(msgpack.encode(planner.outline(snapshots[0])), type=planner.Outline)
        messages = [msgpack.encode(planner.report(snapshot, first)) for snapshot in snapshots]
        figures["bytes that process 0 receives"] = sum(map(len, messages))

        start = time.perf_counter()
        draft.begin()
        plan = planner.Plan(first, [msgpack.decode(message, type=planner.Report) for message in messages])
        answers = [msgpack.encode(each) for each in plan.parts]
        figures["seconds to commit"] += time.perf_counter() - start
        figures["bytes that another process receives"] = sum(
            map(len, [answers[-1], msgpack.encode([first, plan.apart])])
        )

        indexes = []
        while snapshots:
            process = len(indexes)
            share = planner.Share(snapshots.pop(0), plan.apart, msgpack.decode(answers[process], type=planner.Part))
            indexes.append(
                write.write_index(
                    folder,
                    draft.token,
                    process,
                    Index(
                        write.write_packs(folder, draft.token, process, [(plan, None) for plan in share.packs]),
                        share.local,
                        share.arrays,
                    ),
                )
            )
            if process == 0:
                roots = share.roots

        start = time.perf_counter()
        draft.commit(write.encode(draft.token, write.Label(), roots, plan.arrays, list(plan.layouts), indexes))
        figures["seconds to commit"] += time.perf_counter() - start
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
    windows = [HostWindow(np.zeros_like(values), box) for _, box, values in expected]
    with (
        mock.patch.object(LocalFolder, "read", counting(LocalFolder.read)),
        mock.patch.object(FileReader, "_read_once", counting(FileReader._read_once)),
    ):
        start = time.perf_counter()
        reader = Reader(folder, process=process)
        plan = ReadPlan(reader)
        for (name, array), window in zip(tree.leaves(reader.tree), windows, strict=True):
            plan.add(name, array, [window], "float32")
        plan.check_files()
        figures["seconds to plan a read"] = time.perf_counter() - start
        plan.run()
    assert all(np.array_equal(window.array, values) for window, (*_, values) in zip(windows, expected, strict=True))
