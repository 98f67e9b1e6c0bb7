"""Panels from scores.json: the headline figures, and accuracy against NFE, k and cost."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flowlm.evaluation.report.panels import Axis, Chart, Line, Panel, Table, percent
from flowlm.evaluation.report.published import Paper
from flowlm.evaluation.report.runs import Evaluated, Run
from flowlm.evaluation.report.sampler_names import sampler_name, variant_name

NFE = Axis("NFE", log=True)
_PASS_AT_1 = Axis("pass@1", percent=True)


def by_evaluation(runs: Sequence[Run]) -> dict[str, list[tuple[Run, Evaluated]]]:
    """Evaluations that share a name and a task go into one chart. Keyed by a title for it."""
    groups = defaultdict(list)
    for run in runs:
        for name, evaluated in run.evaluations.items():
            groups[_title(name, evaluated.scores.get("task", name))].append((run, evaluated))
    return groups


def _title(name: str, task: str) -> str:
    return task if name in ("main", task) else f"{task} ({name})"


def accuracy_text(rates: Mapping[str, Any], metric: str = "pass@1") -> str | None:
    spread = rates.get(f"{metric}_sd")
    return percent(rates.get(metric)) if spread is None else f"{rates[metric]:.2%} ± {100 * spread:.2f}"


def _headline(title: str, run: Run, scores: Mapping[str, Any]) -> dict[str, Any]:
    settings, seeds = scores["settings"], len(scores["seeds"])
    return {
        "Run": run,
        "Task": title,
        "pass@1": accuracy_text(scores),
        "pass@seeds": percent(scores.get(f"pass@{seeds}")) if seeds > 1 else None,
        "Majority vote": percent(scores.get("majority_vote")) if seeds > 1 else None,
        "Problems": f"{scores['problems']:,}",
        "Seeds": seeds,
        "Rule": scores["rule"],
        "Sampler": sampler_name(settings.get("sampler", {})) or None,
        "NFE": settings.get("nfe"),
        "Guidance": settings.get("guidance"),
        "Step": settings.get("step"),
        "EMA": settings.get("ema"),
    }


def headline_table(runs: Sequence[Run]) -> Iterator[Panel]:
    rows = [
        _headline(title, run, evaluated.scores)
        for title, group in by_evaluation(runs).items()
        for run, evaluated in group
        if "pass@1" in evaluated.scores
    ]
    yield Table("Scores", rows, "± is the standard deviation over generation seeds, in points.")


def lines_against_nfe(run: Run, evaluated: Evaluated, key: str) -> list[Line]:
    """The score `key`, with a line for each sampler of the sweep."""
    sweeps: dict[str, dict[int, Mapping[str, Any]]] = defaultdict(dict)
    for whole in evaluated.variants:
        spreads = {f"{name}_sd": sd for name, sd in (whole.get("metrics_sd") or {}).items()}
        scores = {**whole, **whole.get("metrics", {}), **spreads}
        if scores.get(key) is not None and "nfe" in scores["settings"]:
            sweeps[variant_name(scores, evaluated.scores)].setdefault(scores["settings"]["nfe"], scores)
    lines = []
    for name, points in sweeps.items():
        nfes = sorted(points)
        spread = [points[nfe].get(f"{key}_sd") for nfe in nfes]
        lines.append(Line(run, nfes, [points[nfe][key] for nfe in nfes], name, spread))
    return lines


def _published_lines(run: Run, task: str | None, paper: Paper | None) -> Iterator[Line]:
    for score in paper.scores if paper else ():
        if (score.task, score.metric, score.rule) == (task, "pass@1", None):
            fractions = [value / 100 for value in score.percent.values()]
            yield Line(run, list(score.percent), fractions, sampler_name(score.sampler), is_published=True)


def accuracy_against_nfe(runs: Sequence[Run]) -> Iterator[Panel]:
    for title, group in by_evaluation(runs).items():
        lines = [line for run, evaluated in group for line in lines_against_nfe(run, evaluated, "pass@1")]
        for run, evaluated in group:
            lines += _published_lines(run, evaluated.scores.get("task"), run.published)
        if len({x for line in lines for x in line.x}) > 1 or len(lines) > 1:
            yield Chart(
                f"Accuracy against NFE: {title}", NFE, _PASS_AT_1, lines, "Each NFE has its own grid."
            )


def pass_at_k(runs: Sequence[Run]) -> Iterator[Panel]:
    for title, group in by_evaluation(runs).items():
        lines = []
        for run, evaluated in group:
            if "pass@2" in (scores := evaluated.scores):
                ks = list(range(1, len(scores["seeds"]) + 1))
                lines.append(Line(run, ks, [scores[f"pass@{k}"] for k in ks]))
        note = "The chance that at least one of k samples is right."
        yield Chart(f"pass@k: {title}", Axis("k", log=True), Axis("pass@k", percent=True), lines, note)


def _cost_lines(run: Run) -> Iterator[tuple[str, Line]]:
    name = run.config.get("train", {}).get("eval_name", "main")
    task = run.config.get("eval", {}).get(name, {}).get("task", name)
    hours, accuracy = run.metric("eval_pass@1", against="device_hours")
    yield _title(name, task), Line(run, hours.tolist(), accuracy.tolist(), "during training")
    for name, results in run.scores_over_time.items():
        points = {s["settings"].get("device_hours"): s for s in results if "pass@1" in s}
        if costs := sorted(hours for hours in points if hours is not None):
            rates, spread = ([points[cost][key] for cost in costs] for key in ("pass@1", "pass@1_sd"))
            yield _title(name, points[costs[-1]]["task"]), Line(run, costs, rates, "checkpoints", spread)


def accuracy_against_cost(runs: Sequence[Run]) -> Iterator[Panel]:
    groups = defaultdict(list)
    for title, line in (each for run in runs for each in _cost_lines(run)):
        groups[title].append(line)
    for title, lines in groups.items():
        if sum(len(line.x) for line in lines) > 1:
            note = "Time in training steps, summed over devices: GPU-hours, where the run had GPUs."
            yield Chart(f"Accuracy against cost: {title}", Axis("device-hours"), _PASS_AT_1, lines, note)
