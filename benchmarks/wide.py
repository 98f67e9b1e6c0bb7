"""Whole runs and the Python API at shapes that nothing was tuned to, one change at a time.

    python benchmarks/wide.py GSM8K_FOLDER --json results.json

The base is a small ELF-REG on GSM8K rows, over tiny random frozen models with a byte vocabulary.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import transformers

import flowlm
from figures import parser_for, publish
from flowlm.pretrained import Pretrained
from flowlm_launch import stages
from flowlm_launch.experiment import Experiment
from flowlm_launch.recipe import load_recipe

BASE = [
    "data.train.limit=500",
    "data.canvas=500",
    "data.max_dropped=1",
    "model={width: 96, depth: 2, heads: 2, bottleneck: 32}",
    "train={steps: 8, global_batch: 10, compile: false}",
    "cache={shard_rows: 50}",
]
CHANGES = {
    "base": [],
    "canvas 250": ["data.canvas=250"],
    "canvas 1500": ["data.canvas=1500"],
    "width 330": ["model.width=330", "model.heads=5"],
    "49k tokens": ["encoder.model={large}", "teacher.model={large}"],
    "elastic": ["data.canvas=1500", "elastic.canvases=[400, 600, 900]"],
    "10x rows and shards": ["data.train.limit=5000"],
}


def _large_vocabulary(folder: Path) -> Path:
    tokenizer = Pretrained.find("HuggingFaceTB/SmolLM2-135M").tokenizer()
    sizes: dict[str, Any] = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    config = transformers.Qwen3Config(vocab_size=len(tokenizer), num_hidden_layers=3, head_dim=8, **sizes)
    transformers.Qwen3Model(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure(experiment: Experiment) -> dict[str, float]:
    rows = len(experiment.prepare().splits["train"])
    caching = _seconds(lambda: stages.cache(experiment, 1))
    stages.train(experiment, 1)
    steps = [json.loads(line) for line in experiment.folder.metrics.read_bytes().splitlines()][2:]
    model = flowlm.load(experiment.folder.model)
    model.generate("warm up", nfe=2)
    prompts = {count: [f"What is {n} + 1?" for n in range(count)] for count in (1, 32)}
    return {
        "cached_rows_per_s": rows / caching,
        **{
            key: statistics.median(step[key] for step in steps)
            for key in ("rows_per_s", "tflops_per_device", "data_wait_s")
        },
        **{
            f"samples_per_s_of_{n}": n / _seconds(partial(model.generate, each, retry=False))
            for n, each in prompts.items()
        },
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("gsm8k", type=Path, metavar="GSM8K_FOLDER")
    args, figures = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        large = _large_vocabulary(Path(scratch) / "large")
        for name, changes in {"warm-up": ["data.train.limit=50"], **CHANGES}.items():
            folders = [f"output={scratch}/{name}", f"cache.dir={scratch}/cache-{name}"]
            own = [
                f"data.train={args.gsm8k / 'train.jsonl'}",
                *BASE,
                *(c.format(large=large) for c in changes),
                *folders,
            ]
            figures[name] = measure(Experiment(load_recipe("smoke", own)))
    publish({name: figures[name] for name in CHANGES}, args.json)


if __name__ == "__main__":
    main()
