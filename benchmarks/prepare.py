"""Speed and memory of the prepare stage, with decontamination and a validation split.

    python benchmarks/prepare.py GSM8K_FOLDER --rows 100000 1000000 [--json FILE]

The corpus is made from GSM8K's train.jsonl, and checked against its test.jsonl. Each size runs in a fresh
process, and its time covers all of `prepare`: checksums, loading the tokenizer, and writing the shards.
"""

import argparse
import json
import multiprocessing
import os
import random
import re
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from flowlm.data.tables import Table, read_rows
from flowlm.pretrained import Pretrained
from flowlm_prep.prepare import Benchmark, DataConfig, HeldOut, prepare


def write_corpus(gsm8k: Path, path: Path, rows: int, solutions: int) -> None:
    """Shuffled rows in OpenMathInstruct-2's layout. A question is a real one with other numbers."""
    rng = random.Random(0)
    problems = list(read_rows(Table(path=str(gsm8k / "train.jsonl"))))

    def renumbered(text: str) -> str:
        return re.sub(r"\d+", lambda digits: str(rng.randrange(10 ** len(digits[0]) + 20)), text)

    sampled = rng.choices(problems, k=max(1, rows // solutions))
    questions = [(renumbered(problem["question"]), problem["answer"]) for problem in sampled]
    order = [row % len(questions) for row in range(rows)]
    rng.shuffle(order)
    with path.open("w") as file:
        for question, solution in map(questions.__getitem__, order):
            rationale, answer = solution.split("\n#### ")
            row = {
                "problem": question,
                "generated_solution": renumbered(rationale),
                "expected_answer": answer,
            }
            file.write(json.dumps(row) + "\n")


def measure(gsm8k: Path, corpus: Path, tokenizer_name: str) -> dict[str, float]:
    test = Table(path=str(gsm8k / "test.jsonl"))
    benchmark = Benchmark("gsm8k", "gsm8k", lambda: [HeldOut(row["question"]) for row in read_rows(test)])
    source = {"path": str(corpus), "format": "numeric", "answer": "expected_answer"}
    config = DataConfig.model_validate({"train": source, "max_prompt_tokens": 256, "validation": {}})
    tokenizer = Pretrained.find(tokenizer_name)
    tokenizer.folder(weights=False)
    start, cpu_start = time.perf_counter(), time.process_time()
    tokens = prepare(config, tokenizer, corpus.parent / "cache", [benchmark])
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    rows = tokens.report["sources"][0]["read"]
    return {
        "rows": rows,
        "tokens_per_row": float(tokens.splits["train"].total_len.mean()),
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "rows_per_s": rows / seconds,
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "load_average": os.getloadavg()[0],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gsm8k", type=Path, help="a folder with GSM8K's train.jsonl and test.jsonl")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--solutions", type=int, default=30, help="rows for each question")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    results = []
    for rows in arguments.rows:
        fresh_process = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as scratch, fresh_process:
            corpus = Path(scratch) / "corpus.jsonl"
            write_corpus(arguments.gsm8k, corpus, rows, arguments.solutions)
            results.append(
                fresh_process.submit(measure, arguments.gsm8k, corpus, arguments.tokenizer).result()
            )
        print("  ".join(f"{name} {value:,.2f}".removesuffix(".00") for name, value in results[-1].items()))
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
