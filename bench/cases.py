"""The cases by name, and how a new process runs one."""

import logging
import multiprocessing
import resource
import warnings

from bench import report

JOBS = {"fsdp2": ("fsdp2", 2), "fsdp2x8": ("fsdp2", 8), "jax2": ("jax", 2)}
# Those that the table of targets and the plot are made from.
HEADLINE = ["gpt2", "many", "memory", "shared", "tier", *JOBS, "s3", "scale"]
NAMES = [*HEADLINE, "loader", "keras", "recompute", "cli", "cheap"]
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
        tier,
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
        figures = {count: scale.simulate(folder / str(count), count, 1000) for count in (64, 256, 1024)}
        text = report.scale(figures)
    elif case == "tier":
        figures = tier.measure(folder, rounds)
        text = report.table(["", "Seconds"], [[name, f"{seconds:.3f}"] for name, seconds in figures.items()])
    elif case == "shared":
        figures = list(cheap.shared(folder, rounds))
        text = cheap.as_table(figures)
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
        text = report.duel(figures := timing.measure_bucket(folder, rounds))
    else:
        text = report.duel(figures := jobs.measure(*JOBS[case], folder, rounds))
    return figures, text
