"""The eval stage: which weights are evaluated, and what is printed."""

import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from flowlm.errors import FlowlmError, suggest
from flowlm.evaluation.analysis.runner import Analysis
from flowlm.evaluation.runner import Evaluation, Weights
from flowlm.evaluation.scoring import summary_line
from flowlm.model_folder import find_model, read_spec
from flowlm_launch.experiment import Experiment
from flowlm_launch.run_weights import checkpoint_weights, final_weights, folder_weights

_SHOWN_SAMPLES = 4
_SHOWN_CHARACTERS = 400


def evaluations(
    experiment: Experiment, only: Sequence[str] = (), model: str | None = None, step: int | None = None
) -> list[Evaluation]:
    """Of the finished run, of one of its checkpoints, or of any `model`."""
    recipe, run = experiment.recipe, experiment.folder
    for name in only:
        if name not in recipe.eval:
            raise FlowlmError(f"the recipe has no eval '{name}'; {suggest(name, recipe.eval)}")
    out = run.evaluations
    weights: Callable[[float | None], Weights]
    if model is not None:
        folder = find_model(model)
        if run.status() is not None and folder.resolve() != run.model.resolve():
            raise FlowlmError(f"{run.path} holds a run with scores of its own; give --model another output")
        weights = partial(folder_weights, folder, experiment.cache_dir)
    elif step is not None:
        folder, weights, out = (
            run.model_assets,
            partial(checkpoint_weights, run, step),
            run.path / f"eval-step-{step}",
        )
    else:
        status = run.status()
        if status is None or not run.model.exists() or read_spec(run.model)[1]["step"] != status["steps"]:
            raise FlowlmError(
                f"{run.path} has not finished training; run `flowlm train`, or pass --step or --model"
            )
        folder, weights = run.model, partial(final_weights, run, experiment.cache_dir)
    weights = cache(weights)
    chosen = [
        Evaluation(name, config, recipe.sampler, folder, weights, out / name)
        for name, config in recipe.eval.items()
        if name in only or not only
    ]
    for evaluation in chosen:
        evaluation.check()
    return chosen


def analyses(experiment: Experiment, chosen: Sequence[Evaluation]) -> list[Analysis]:
    template = experiment.recipe.data.response_template
    return [Analysis(each, each.config.analysis, template) for each in chosen if each.config.analysis]


def _first_rows(path: Path, step: int) -> list[dict]:
    lines = path.read_text(encoding="utf-8").split("\n")[:-1]
    return [json.loads(line) for line in lines[::step][:_SHOWN_SAMPLES]]


def _one_line(text: str) -> str:
    shown = text.strip()[:_SHOWN_CHARACTERS]
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in shown)


def score_and_print(evaluation: Evaluation) -> None:
    scores = evaluation.score()
    seeds = len(evaluation.config.seeds)
    rows = (_first_rows(evaluation.out / name, seeds) for name in ("samples.jsonl", "verdicts.jsonl"))
    for sample, verdict in zip(*rows, strict=True):
        print(f"Q: {_one_line(sample['question'])}")
        print(f"A: {_one_line(sample['response'])}   [{'right' if verdict['correct'] else 'wrong'}]")
    for label, result in scores.items():
        print(f"{evaluation.name}{label and f' [{label}]'} - {summary_line(result)}", flush=True)
