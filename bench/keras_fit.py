"""The callback beside Keras's own for Orbax, in a real `fit` on jax. Each figure is from a process of its own."""

import multiprocessing
import os
import shutil
import statistics
import time

from bench import memory
from bench.report import table

OURS, THEIRS = "midrun.keras.Checkpoint", "OrbaxCheckpoint"
WIDTH, DEPTH = 2048, 31  # 520 MB of weights, and twice that in Adam


def measure(folder, rounds):
    samples = {OURS: [], THEIRS: []}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for _ in range(rounds):
            for name, rows in samples.items():
                total, *saving = pool.apply(_save, (name, folder / "run", 1))
                restored, *restoring = pool.apply(_restore, (name, folder / "run"))
                assert restored == total, name
                shutil.rmtree(folder / "run")
                rows.append([*saving, *restoring, pool.apply(_save, (name, folder / "run", 3))[-1]])
                shutil.rmtree(folder / "run")
    medians = {
        name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in samples.items()
    }
    ratios = [theirs / ours for ours, theirs in zip(*medians.values(), strict=True)]
    cells = [
        f"{ratio:.2f}" + " **missed**" * (ratio < least)
        for ratio, least in zip(ratios, [1.5, 1, 1.5, 1, 1], strict=True)
    ]
    rows = [[name, *map("{:.{}f}".format, figures, [2, 0, 2, 0, 0])] for name, figures in medians.items()]
    return table(
        ["", "One save, s", "MiB", "Cold restore, s", "MiB", "Three epochs, MiB"], [*rows, ["Theirs / ours", *cells]]
    )


def _trained():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    import numpy as np

    model = keras.Sequential([keras.Input((WIDTH,)), *(keras.layers.Dense(WIDTH) for _ in range(DEPTH))])
    model.compile("adam", "mse")
    data = np.random.default_rng().normal(size=(2, 4, WIDTH)).astype("float32")
    model.fit(*data, verbose=0)
    os.sync()
    return keras, model, data


def _total(model):
    return sum(float(variable.numpy().sum(dtype="float64")) for variable in model.variables + model.optimizer.variables)


def _files(folder, action):
    for file in filter(os.path.isfile, folder.rglob("*")):
        with open(file, "rb") as handle:
            action(handle.fileno())


def _save(name, folder, epochs):
    keras, model, data = _trained()
    import midrun

    callback = (midrun.keras.Checkpoint if name == OURS else keras.callbacks.OrbaxCheckpoint)(
        folder, **({} if name == OURS else {"monitor": "loss"})
    )
    start = []
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: start or start.extend([memory.reset_peak(), time.perf_counter()])
    )
    model.fit(*data, epochs=epochs, verbose=0, callbacks=[clock, callback])
    if name == THEIRS:
        _files(folder, os.fsync)
    seconds, extra = time.perf_counter() - start[1], memory.peak() - start[0]
    return _total(model), seconds, extra


def _restore(name, folder):
    _, model, _ = _trained()
    import jax
    import orbax.checkpoint  # noqa: F401

    import midrun.keras

    _files(folder, lambda descriptor: os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED))
    before, start = memory.reset_peak(), time.perf_counter()
    if name == OURS:
        midrun.keras.load_model(folder, model=model, optimizer=True)
    else:
        model.load_weights(folder)
    jax.block_until_ready([variable.value for variable in model.variables + model.optimizer.variables])
    seconds, extra = time.perf_counter() - start, memory.peak() - before
    return _total(model), seconds, extra
