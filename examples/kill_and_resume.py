"""Run a training script unbroken; then again with a SIGKILL in mid-epoch and a restart; and compare the weights.

python examples/kill_and_resume.py [examples/nnx_gpt.py]
"""

import argparse
import signal
import subprocess
import sys
import tempfile
from pathlib import Path


def run(script, folder, kill_at=None):
    """The lines that the script prints."""
    lines = []
    with subprocess.Popen([sys.executable, script, folder], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            lines.append(line.strip())
            step = int(line.split()[1]) if line.startswith("step ") else None
            if step is None or step % 25 == 0 or step == kill_at:
                print(f"   {line}", end="", flush=True)
            if kill_at is not None and step == kill_at:
                process.kill()
                break
    if process.returncode != (0 if kill_at is None else -signal.SIGKILL):
        sys.exit(f"{script} ended with status {process.returncode}.")
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("script", nargs="?", default=Path(__file__).with_name("torch_gpt.py"))
    parser.add_argument("--kill-at", type=int, nargs="+", default=[75], help="steps that the script prints")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        print("1. An unbroken run")
        unbroken = run(args.script, f"{folder}/unbroken")
        for step in args.kill_at:
            print(f"2. The same run, killed with SIGKILL at step {step}")
            run(args.script, f"{folder}/killed", step)
        print("3. The same command again")
        resumed = run(args.script, f"{folder}/killed")

    if resumed[0] == unbroken[0]:
        sys.exit("The kill came before the first checkpoint, so nothing was resumed.")
    if resumed[-1] != unbroken[-1]:
        sys.exit("The final weights DIFFER.")
    print("The final weights are equal, bit for bit.")


if __name__ == "__main__":
    main()
