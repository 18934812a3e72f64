import argparse
import logging
import resource
import tempfile
import warnings
from pathlib import Path

from bench import cli, jobs, keras_fit, memory, report, scale

CASES = ["gpt2", "many", "memory", "fsdp2", "jax2", "s3", "scale", "loader", "keras", "recompute", "cli", "cheap"]
CASES += ["planning"]


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description="Time midrun beside its peers. Linux only.")
    parser.add_argument("--folder", help="a folder on the disk to measure (default: the temporary folder)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--tools", nargs="+", help="for gpt2 and many: only the tools whose names start with these")
    args = parser.parse_args()

    # Here, so that the processes which `memory` and the peers spawn need not import every tool.
    from bench import cheap, loader, planning, recompute, timing, tools

    # torch-checkpointing holds descriptors for each tensor.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    warnings.filterwarnings("ignore", module="torch")
    logging.disable(logging.WARNING)
    kinds = [kind for kind in tools.TOOLS if kind.name.startswith(tuple(args.tools or [""]))]
    results = {}
    for case in args.cases:
        with tempfile.TemporaryDirectory(dir=args.folder) as name:
            folder = Path(name)
            if case in ("gpt2", "many"):
                results[case] = timing.measure(case, kinds, folder, args.rounds)
                text = report.timings(results[case])
            elif case == "memory":
                results[case] = memory.measure(folder)
                text = report.memory(results[case])
            elif case == "scale":
                text = report.scale(scale.simulate(folder / case, 1024, 1000))
            elif case == "loader":
                text = loader.measure(args.rounds)
            elif case == "keras":
                text = keras_fit.measure(folder, args.rounds)
            elif case == "recompute":
                text = recompute.measure(args.rounds)
            elif case == "planning":
                text = planning.measure(args.rounds)
            elif case == "cli":
                text = cli.measure(folder)
            elif case == "cheap":
                text = cheap.measure(folder, args.rounds)
            elif case == "s3":
                text = report.duel(timing.measure_bucket(folder, args.rounds))
            else:
                text = report.duel(jobs.measure(case, folder, args.rounds))
        print(f"**{case}**\n\n{text}", flush=True)
    if len(results) == 3 and not args.tools:
        print(report.targets(results["gpt2"], results["many"], results["memory"], {k.name: k.framework for k in kinds}))


if __name__ == "__main__":
    main()
