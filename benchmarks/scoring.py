"""Speed of `flowlm score`, timed as a whole command, and of the sanitizer against EvalPlus's own.

    python benchmarks/scoring.py DATA_FOLDER [--tasks gsm8k math500 humaneval] [--seeds 16] [--json FILE]

DATA_FOLDER is laid out like FLOWLM_TEST_DATA. Even seeds answer with the benchmark's own solution and odd
seeds wrongly. No two responses to a problem are equal, and no program loops.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from flowlm.data.tables import read_rows
from flowlm.data.text import TextSource
from flowlm.evaluation.tasks import TaskConfig, load_task
from flowlm.evaluation.tasks.programs import sanitize

FILES = {
    "gsm8k": "gsm8k/test.jsonl",
    "math500": "math500/test.jsonl",
    "humaneval": "evalplus/HumanEvalPlus-v0.1.10.jsonl.gz",
}


def response(task: str, rows: list[dict[str, Any]], index: int, seed: int) -> str:
    if task == "humaneval":
        row = rows[index]
        body = "\n    return None" if seed % 2 else row["canonical_solution"]
        return f"import math as seed_{seed}\n{row['prompt']}{body}"
    row = rows[(index + seed) % len(rows) if seed % 2 else index]
    return f"Attempt {seed}. {row['solution' if task == 'math500' else 'answer']}"


def time_command(task: str, data: Path, seeds: int) -> dict[str, float]:
    rows = list(read_rows(TextSource(path=str(data))))
    with tempfile.TemporaryDirectory() as folder:
        samples = Path(folder, "samples.jsonl")
        with samples.open("w") as file:
            for seed in range(seeds):
                for index in range(len(rows)):
                    sample = {"id": index, "seed": seed, "response": response(task, rows, index, seed)}
                    print(json.dumps(sample), file=file)
        command = [sys.executable, "-c", "from flowlm_launch.cli import main; raise SystemExit(main())"]
        start = time.perf_counter()
        subprocess.run([*command, "score", task, samples, "--data", data, "--out", folder], check=True)
        return {"samples": len(rows) * seeds, "seconds": time.perf_counter() - start}


def time_sanitizers(data: Path) -> dict[str, float]:
    import evalplus.sanitize

    problems = load_task(TaskConfig(task="humaneval", data=TextSource(path=str(data)))).problems
    seconds, results = {}, []
    for name, function in (("evalplus_seconds", evalplus.sanitize.sanitize), ("flowlm_seconds", sanitize)):
        start = time.perf_counter()
        results.append([function(problem.answer, None) for problem in problems])
        seconds[name] = time.perf_counter() - start
    assert results[0] == results[1]
    return {"programs": len(problems), **seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    results = {task: time_command(task, args.data / FILES[task], args.seeds) for task in args.tasks}
    if "humaneval" in args.tasks:
        results["sanitizer"] = time_sanitizers(args.data / FILES["humaneval"])
    print(json.dumps(results, indent=1))
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
