"""From samples to scores. Only a task that scores with a model imports torch."""

import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from flowlm.errors import FlowlmError
from flowlm.evaluation.metrics import majority_vote, pass_rates, spread_over_seeds
from flowlm.evaluation.samples import Sample, arrange, read_samples
from flowlm.evaluation.tasks import MeasuredTask, Task
from flowlm.storage import read_manifest, write_manifest, write_text

__all__ = ["Sample", "headline", "read_scores", "score", "score_file", "summary_line"]

_FORMAT = "flowlm-scores"
_VERSION = 1

T = TypeVar("T")
_Results = tuple[dict[str, Any], list[dict[str, Any]]]  # scores.json, and the rows of verdicts.jsonl


def score(task: Task, samples: Sequence[Sample]) -> dict[str, Any]:
    """pass@1, pass@k and majority vote under the headline rule and every other; or a task's "metrics"."""
    return _scores_and_verdicts(task, arrange(samples, [problem.id for problem in task.problems]))[0]


def score_file(task: Task, samples_path: Path, out_dir: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Write verdicts.jsonl and then scores.json, which records `settings` beside the scores."""
    samples = read_samples(samples_path)
    try:
        grid = arrange(samples, [problem.id for problem in task.problems])
    except FlowlmError as error:
        raise FlowlmError(f"{samples_path}: {error}") from error
    try:
        out_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FlowlmError(f"cannot make the folder {out_dir}: {error.strerror}") from error
    scores, verdicts = _scores_and_verdicts(task, grid)
    scores |= {"settings": settings, "scoring": task.record(), "flowlm": version("flowlm")}
    # A kill between the two writes must not leave old scores beside new verdicts.
    (out_dir / "scores.json").unlink(missing_ok=True)
    write_text(out_dir / "verdicts.jsonl", "".join(json.dumps(row) + "\n" for row in verdicts))
    write_scores(out_dir, scores)
    return scores


def write_scores(out_dir: Path, scores: dict[str, Any]) -> None:
    write_manifest(out_dir / "scores.json", _FORMAT, _VERSION, scores)


def read_scores(out_dir: Path) -> dict[str, Any]:
    return read_manifest(out_dir / "scores.json", _FORMAT, _VERSION)


def headline(scores: dict[str, Any]) -> dict[str, float]:
    """The figures to follow during training. One that could not be measured is left out."""
    figures = scores["metrics"] if "metrics" in scores else {"pass@1": scores["pass@1"]}
    return {name: value for name, value in figures.items() if value is not None}


def summary_line(scores: dict[str, Any]) -> str:
    seeds = len(scores["seeds"])
    parts = _metric_parts(scores) if "metrics" in scores else _accuracy_parts(scores, seeds)
    size = f"{scores['problems']} problems x {seeds} seed{'s' * (seeds > 1)}"
    return f"{scores['task']}: {', '.join(parts)}; {size}"


def _metric_parts(scores: dict[str, Any]) -> list[str]:
    parts = []
    for name, value in headline(scores).items():
        digits, spread = 3 if name.endswith("repetition") else 2, scores["metrics_sd"][name]
        parts.append(f"{name} {value:.{digits}f}" + ("" if spread is None else f" +- {spread:.{digits}f}"))
    return [*parts, f"{scores['empty']} empty"] if scores["empty"] else parts


def _accuracy_parts(scores: dict[str, Any], seeds: int) -> list[str]:
    spread = f" +- {100 * scores['pass@1_sd']:.2f}" if seeds > 1 else ""
    parts = [f"pass@1 {scores['pass@1']:.2%}{spread} ({scores['rule']})"]
    others = {rule: rates for rule, rates in scores["rules"].items() if rule != scores["rule"]}
    parts += [f"{rule} {rates['pass@1']:.2%}" for rule, rates in others.items()]
    if seeds > 1:
        parts.append(f"pass@{seeds} {scores[f'pass@{seeds}']:.2%}")
        if scores["majority_vote"] is not None:
            parts.append(f"majority vote {scores['majority_vote']:.2%}")
    return parts


def _scores_and_figures(task: MeasuredTask, grid: list[list[Sample]]) -> _Results:
    by_seed = task.measure([[sample.response for sample in column] for column in zip(*grid, strict=True)])
    rows = [
        {"id": sample.id, "seed": sample.seed, "correct": None, **measured.by_sample[index]}
        for index, row in enumerate(grid)
        for sample, measured in zip(row, by_seed, strict=True)
    ]
    scores = {
        "task": task.name,
        "problems": len(grid),
        "samples": len(rows),
        "empty": sum(not sample.response.strip() for row in grid for sample in row),
        "seeds": [sample.seed for sample in grid[0]],
        **spread_over_seeds([measured.metrics for measured in by_seed]),
        **task.details(),
    }
    return scores, rows


def _scores_and_verdicts(task: Task, grid: list[list[Sample]]) -> _Results:
    if isinstance(task, MeasuredTask):
        return _scores_and_figures(task, grid)
    seeds = [sample.seed for sample in grid[0]]
    samples = [sample for row in grid for sample in row]
    problems = {problem.id: problem for problem in task.problems}
    verdicts = task.judge([(problems[sample.id], sample.response) for sample in samples])
    answers = [task.extract(sample.response) for sample in samples]

    def by_problem(values: list[T]) -> list[list[T]]:
        return [values[start : start + len(seeds)] for start in range(0, len(values), len(seeds))]

    rules = {rule: pass_rates(by_problem(correct)) for rule, correct in verdicts.items()}
    correct = verdicts[task.rule]
    scores = {
        "task": task.name,
        "rule": task.rule,
        "problems": len(grid),
        "samples": len(samples),
        "correct": sum(correct),
        "unanswered": None if task.runs_code else answers.count(None),
        "seeds": seeds,
        **rules[task.rule],
        "majority_vote": None if task.runs_code else majority_vote(by_problem(answers), by_problem(correct)),
        "rules": rules,
    }
    rows = [
        {
            "id": sample.id,
            "seed": sample.seed,
            "correct": correct[index],
            "extracted": answers[index],
            "rules": {rule: column[index] for rule, column in verdicts.items()},
        }
        for index, sample in enumerate(samples)
    ]
    return scores, rows
