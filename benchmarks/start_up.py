"""The time that each command takes when it has next to nothing to do: on a finished smoke run.

python benchmarks/start_up.py --json results.json
"""

import resource
import subprocess
import sys
import tempfile
import time

from figures import parser_for, publish

COMMANDS = (
    "run smoke",  # does the work; the others find it done
    "--help",
    "status runs/smoke",
    "report runs/smoke",
    "prepare smoke",
    "cache smoke",
    "verify smoke",
    "train smoke",
    "eval smoke",
    "plan smoke",
    "submit smoke --cluster h200 --dry-run",
    "sample runs/smoke/model --prompt 1+1",
)


def measure(command: str, folder: str) -> dict[str, float]:
    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    started, cpu_started = time.perf_counter(), cpu_seconds()
    arguments = [sys.executable, "-m", "flowlm_launch", *command.split()]
    if (done := subprocess.run(arguments, cwd=folder, capture_output=True, text=True)).returncode:
        raise SystemExit(f"flowlm {command} failed:\n{done.stderr}")
    return {"seconds": time.perf_counter() - started, "cpu_seconds": cpu_seconds() - cpu_started}


def main() -> None:
    args = parser_for(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        publish({command: measure(command, folder) for command in COMMANDS}, args.json)


if __name__ == "__main__":
    main()
