"""The elastic canvas against the fixed one, on the recipe `sums`.

    python benchmarks/elastic_canvas.py --seeds 3 --json results.json [--gsm8k train.jsonl]

Both sides take the same steps on the same rows, over one cache. --gsm8k adds the counted FLOPs of
gsm8k-l-fast against gsm8k-l-reg on that file's lengths, under SmolLM2's tokenizer.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import flowlm
from figures import parser_for, publish
from flowlm.data.batches import Step
from flowlm.data.order import step_rows
from flowlm.evaluation.tasks import load_task
from flowlm_launch import stages
from flowlm_launch.experiment import Experiment
from flowlm_launch.recipe import load_recipe

SIDES = {"fixed": "sums", "elastic": "sums-elastic"}
PROBED_CANVASES = (64, 88, 112, 160, 272)
_PROBED_PROBLEMS = 96


def _answers(experiment: Experiment, count: int | None = None, **sampler: Any) -> dict[str, float]:
    """Generates for the recipe's problems, timed from the prompts to the text."""
    config = experiment.recipe.eval["main"]
    task, model = load_task(config), flowlm.load(experiment.folder.model)
    problems, made = task.problems[:count], []
    model.generate(problems[0].question, nfe=3)  # loads the encoder
    started = time.perf_counter()
    for start in range(0, len(problems), config.batch):
        part = problems[start : start + config.batch]
        batch = model.encode([p.id for p in part], [model.prompter.prompt_ids(p.question) for p in part])
        made += model.sample(batch, model.sampler_config(sampler), config.seeds[0])
    seconds = time.perf_counter() - started
    right = np.array(task.judge([(p, m.text) for p, m in zip(problems, made, strict=True)])[task.rule])
    gold_lengths = np.array([len(p.worked_answer or "") for p in problems])
    return {
        "generate_seconds": seconds,
        "accuracy": right.mean(),
        "accuracy_on_longest_quarter": right[gold_lengths >= np.quantile(gold_lengths, 0.75)].mean(),
        "response_tokens": np.mean([len(m.ids) for m in made]).item(),
        "ended": np.mean([m.ended for m in made]).item(),
        "calls": np.mean([m.calls for m in made]).item(),
    }


def measure(recipe: str, seed: int, folder: Path) -> dict[str, Any]:
    """A run that is already in `folder` is not trained again."""
    overrides = [f"seed={seed}", f"output={folder / f'{recipe}-{seed}'}", f"cache.dir={folder / 'cache'}"]
    experiment = Experiment(load_recipe(recipe, overrides))
    stages.train(experiment, 1)
    last = json.loads(experiment.folder.metrics.read_bytes().splitlines()[-1])
    result: dict[str, Any] = {"train_seconds": 3600 * last["device_hours"], **_answers(experiment)}
    if recipe == SIDES["elastic"]:
        result["by_canvas"] = {
            c: _answers(experiment, _PROBED_PROBLEMS, canvas=c, retry=False) for c in PROBED_CANVASES
        }
    return result


def _summary(runs: list[dict[str, Any]]) -> dict[str, Any]:
    summary: dict[str, Any] = {}
    for key, first in runs[0].items():
        values = [run[key] for run in runs]
        if isinstance(first, dict):
            summary[key] = {k: {n: statistics.mean(v[k][n] for v in values) for n in first[k]} for k in first}
        else:
            summary |= {
                key: statistics.mean(values),
                f"{key}_sd": statistics.stdev(values) if runs[1:] else None,
            }
    return summary


def gsm8k_tflop(file: Path, folder: Path) -> dict[str, float]:
    """A row's work at ELF-REG-L's true shapes, over ten steps."""
    import torch

    from flowlm.methods.elf import ElfMethod

    frozen = "{model: HuggingFaceTB/SmolLM2-135M}"
    local = [
        f"data={{train: {json.dumps(str(file))}}}",
        f"encoder={frozen}",
        f"teacher={frozen}",
        "eval=null",
    ]
    tflop = {}
    for side, recipe in (("fixed", "gsm8k-l-reg"), ("elastic", "gsm8k-l-fast")):
        experiment = Experiment(
            load_recipe(recipe, [*local, f"cache.dir={folder / 'cache'}", f"output={folder / side}"])
        )
        spec: Any = experiment.spec
        qwen3 = spec.shape.model_copy(update={"latent_width": 1024, "reg_width": 2048, "vocabulary": 151_669})
        with torch.device("meta"):
            method = experiment.builder.method(spec.model_copy(update={"shape": qwen3}), "bf16", 1)
        assert isinstance(method, ElfMethod)
        tokens = experiment.tokens.splits["train"]
        row_ids = (step_rows(0, number, 512, len(tokens)) for number in range(10))
        steps = (method.augment(Step(0, number, ids, tokens.read(ids))) for number, ids in enumerate(row_ids))
        tflop[side] = sum(map(method.flops, steps)) / 5120 / 1e12
    return {
        **tflop,
        "ratio": tflop["fixed"] / tflop["elastic"],
        "tokens_a_row": tokens.total_len.mean().item(),
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", type=int, default=3, metavar="N")
    parser.add_argument("--gsm8k", type=Path, metavar="FILE")
    parser.add_argument("--runs", type=Path, metavar="DIR", help="keep the runs here, and reuse those found")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.runs or Path(scratch)).resolve()
        runs = [
            {side: measure(recipe, seed, folder) for side, recipe in SIDES.items()}
            for seed in range(args.seeds)
        ]
        results: dict[str, Any] = {side: _summary([run[side] for run in runs]) for side in SIDES}
        for name in ("train", "generate"):
            results[f"{name}_speed_up"] = (
                results["fixed"][f"{name}_seconds"] / results["elastic"][f"{name}_seconds"]
            )
        if args.gsm8k:
            results["gsm8k_tflop_per_row"] = gsm8k_tflop(args.gsm8k, folder)
    publish(results, args.json)


if __name__ == "__main__":
    main()
