import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bench import cases, report


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description="Time midrun beside its peers. Linux only.")
    parser.add_argument("--folder", help="a folder on the disk to measure (default: the temporary folder)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cases", nargs="+", choices=[*cases.NAMES, "headline"], default=cases.NAMES)
    parser.add_argument("--tools", nargs="+", help="for gpt2 and many: only the tools whose names start with these")
    args = parser.parse_args()

    results = {}
    # A process for each case: the frameworks keep what they have allocated, and `cheap` needs most of the memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for case in cases.HEADLINE if args.cases == ["headline"] else args.cases:
            with tempfile.TemporaryDirectory(dir=args.folder) as name:
                results[case], text = pool.submit(cases.measure, case, Path(name), args.rounds, args.tools).result()
            print(f"**{case}**\n\n{text}", flush=True)
    if results.keys() >= set(cases.HEADLINE) and not args.tools:
        print(report.targets(results), report.plot(results), sep="\n")


if __name__ == "__main__":
    main()
