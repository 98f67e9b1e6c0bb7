"""The eval stage: which weights are evaluated, and what is printed."""

import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from flowlm.errors import FlowlmError
from flowlm.evaluation.analysis.runner import Analysis
from flowlm.evaluation.likelihood import Likelihood
from flowlm.evaluation.runner import Evaluation, Weights
from flowlm.evaluation.scoring import summary_line
from flowlm.model_folder import find_model, read_spec
from flowlm.progress import say
from flowlm_launch.experiment import Experiment
from flowlm_launch.recipe import load_recipe
from flowlm_launch.run_weights import checkpoint_weights, final_weights, folder_weights

_SHOWN_SAMPLES = 4
_SHOWN_CHARACTERS = 400


class Subject(NamedTuple):
    """What is evaluated, and where the results go."""

    model: Path
    weights: Callable[[float | None], Weights]  # by EMA
    out: Path


def find_subject(experiment: Experiment, model: str | None = None, step: int | None = None) -> Subject:
    """The finished run, one of its checkpoints, or any `model`."""
    run, cache_dir = experiment.folder, experiment.cache_dir
    if step is not None:
        return Subject(
            run.model_assets, cache(partial(checkpoint_weights, run, step)), run.path / f"eval-step-{step}"
        )
    if model is None:
        status = run.status()
        if status is None or not run.model.exists() or read_spec(run.model)[1]["step"] != status["steps"]:
            raise FlowlmError(
                f"{run.path} has not finished training; run `flowlm train`, or pass --step or --model"
            )
        return Subject(run.model, cache(partial(final_weights, run, cache_dir)), run.evaluations)
    folder = find_model(model)
    if run.status() is not None and folder.resolve() != run.model.resolve():
        raise FlowlmError(f"{run.path} holds a run with scores of its own; give --model another output")
    if (method := read_spec(folder)[0].method) != experiment.recipe.method:
        raise FlowlmError(
            f"{folder} holds a model of the method {method}, and the recipe's is {experiment.recipe.method}"
        )
    return Subject(folder, cache(partial(folder_weights, folder, cache_dir)), run.evaluations)


def evaluations(experiment: Experiment, subject: Subject, only: Sequence[str] = ()) -> list[Evaluation]:
    chosen = [
        Evaluation(
            name, config, experiment.recipe.sampler, subject.model, subject.weights, subject.out / name
        )
        for name, config in experiment.recipe.eval.items()
        if name in only or not only
    ]
    for evaluation in chosen:
        evaluation.check()
    return chosen


def likelihoods(experiment: Experiment, subject: Subject, only: Sequence[str] = ()) -> list[Likelihood]:
    return [
        Likelihood(
            name,
            settings,
            partial(experiment.corpus, data),
            subject.model,
            subject.weights(settings.ema),
            subject.out / name,
        )
        for name, (settings, data) in experiment.builder.likelihoods().items()
        if name in only or not only
    ]


def is_evaluated(experiment: Experiment) -> bool:
    """On any device."""
    subject = find_subject(experiment)
    chosen, bounds = evaluations(experiment, subject), likelihoods(experiment, subject)
    is_scored = all(each.is_scored() for each in chosen) and all(each.is_scored() for each in bounds)
    return is_scored and all(each.is_summarized() for each in analyses(experiment, chosen))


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
        if sample["question"]:
            print(f"Q: {_one_line(sample['question'])}")
        mark = {True: "   [right]", False: "   [wrong]", None: ""}[verdict["correct"]]
        print(f"A: {_one_line(sample['response'])}{mark}")
    for label, result in scores.items():
        print(f"{evaluation.name}{label and f' [{label}]'} - {summary_line(result)}", flush=True)


def warn_if_not_held_out(experiment: Experiment, evaluation: Evaluation) -> None:
    if not experiment.folder.config.exists():
        return
    trained, config = load_recipe(str(experiment.folder.config)), evaluation.config
    held_out = [(each.task, each.data) for each in trained.eval.values()]
    if trained.data.is_decontaminated and (config.task, config.data) not in held_out:
        say(f"Warning: eval.{evaluation.name} was added after training, which may have seen its problems")
