import argparse
import logging
import resource
import tempfile
import warnings
from pathlib import Path

from bench import memory, report, workloads


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description="Time midrun beside its peers. Linux only.")
    parser.add_argument("--folder", help="a folder on the disk to measure (default: the temporary folder)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workload", choices=list(workloads.SHAPES), help="time only this one")
    parser.add_argument("--tools", nargs="+", help="time only the tools whose names start with one of these")
    args = parser.parse_args()

    # Here, so that the processes which `memory` and the peers spawn need not import every tool.
    from bench import timing, tools

    # torch-checkpointing holds descriptors for each tensor.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    warnings.filterwarnings("ignore", module="torch")
    logging.disable(logging.WARNING)
    kinds = [kind for kind in tools.TOOLS if kind.name.startswith(tuple(args.tools or [""]))]
    results = {}
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        for workload in [args.workload] if args.workload else workloads.SHAPES:
            results[workload] = timing.measure(workload, kinds, Path(folder), args.rounds)
            print(f"**{workload}**\n\n{report.timings(results[workload])}", flush=True)
        if not args.workload and not args.tools:
            extra = memory.measure(Path(folder))
            print(report.memory(extra))
            print(report.targets(results["gpt2"], results["many"], extra, {k.name: k.framework for k in kinds}))


if __name__ == "__main__":
    main()
