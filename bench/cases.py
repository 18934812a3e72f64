"""The cases by name, and how a new process runs one."""

import logging
import multiprocessing
import resource
import warnings

from bench import report

NAMES = ["gpt2", "many", "memory", "fsdp2", "jax2", "s3", "scale", "loader", "keras", "recompute", "cli", "cheap"]
NAMES += ["planning", "language", "jax-plan", "tracking", "operating", "trainer"]


def measure(case, folder, rounds, names):
    """The figures, where the table of targets needs them, and the case's own table."""
    # Here, so that only the process that measures holds every tool.
    from bench import (
        cheap,
        cli,
        jax_planning,
        jobs,
        keras_fit,
        language_models,
        loader,
        memory,
        operating,
        planning,
        recompute,
        scale,
        timing,
        tools,
        tracking,
    )

    multiprocessing.set_start_method(None, force=True)  # Loaders start their workers as they do in a script.
    # torch-checkpointing holds descriptors for each tensor.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    warnings.filterwarnings("ignore", module="torch")
    logging.disable(logging.WARNING)
    figures = None
    if case in ("gpt2", "many"):
        kinds = [kind for kind in tools.TOOLS if kind.name.startswith(tuple(names or [""]))]
        figures = timing.measure(case, kinds, folder, rounds)
        text = report.timings(figures)
    elif case == "memory":
        figures = memory.measure(folder)
        text = report.memory(figures)
    elif case == "scale":
        text = report.scale(scale.simulate(folder / case, 1024, 1000))
    elif case == "loader":
        text = loader.measure(rounds)
    elif case == "keras":
        text = keras_fit.measure(folder, rounds)
    elif case == "recompute":
        text = recompute.measure(rounds)
    elif case == "language":
        text = language_models.measure(rounds)
    elif case == "jax-plan":
        text = jax_planning.measure()
    elif case == "planning":
        text = planning.measure(rounds)
    elif case == "tracking":
        text = tracking.measure(folder, rounds)
    elif case == "operating":
        text = operating.measure(folder, rounds)
    elif case == "trainer":
        from bench import trainer

        text = trainer.measure(folder, rounds)
    elif case == "cli":
        text = cli.measure(folder)
    elif case == "cheap":
        text = cheap.measure(folder, rounds)
    elif case == "s3":
        text = report.duel(timing.measure_bucket(folder, rounds))
    else:
        text = report.duel(jobs.measure(case, folder, rounds))
    return figures, text
