"""A paper's figures beside ours, and what keeps the two from being like for like."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flowlm.evaluation.report.analysis_panels import EXIT_FIGURES, figure_text, figures_at_exit
from flowlm.evaluation.report.panels import Panel, Table
from flowlm.evaluation.report.published import Paper, PublishedScore
from flowlm.evaluation.report.runs import Run
from flowlm.evaluation.report.sampler_names import sampler_name, sweep_settings
from flowlm.evaluation.report.score_panels import accuracy_text

_SHOWN_CHARACTERS = 60


def _our_scores(run: Run, score: PublishedScore, nfe: int) -> Mapping[str, Any] | None:
    """With the published sampler, and all else as in the evaluation's own settings."""
    for evaluated in run.evaluations.values():
        wanted = sweep_settings(evaluated.scores) | score.sampler | {"nfe": nfe}
        for scores in evaluated.variants if evaluated.departures else ():
            if scores.get("task") == score.task and sweep_settings(scores) == wanted:
                return scores
    return None


def _score_rows(run: Run, paper: Paper) -> Iterator[dict[str, Any]]:
    for score in paper.scores:
        for nfe, published in score.percent.items():
            scores = _our_scores(run, score, nfe) or {}
            rates = scores.get("rules", {}).get(score.rule, {}) if score.rule else scores
            ours = rates.get(score.metric)
            yield {
                "Figure": ", ".join(filter(None, (f"{score.task} {score.metric}", score.rule))),
                "Sampler": sampler_name(score.sampler),
                "NFE": nfe,
                "Published": f"{published:.2f}%",
                "Ours": "not run" if ours is None else accuracy_text(rates, score.metric),
                "Difference": None if ours is None else f"{100 * ours - published:+.2f}",
                "Seeds, published / ours": f"{score.seeds} / {len(scores.get('seeds', ()))}",
                "Source": score.source,
            }


def _other_rows(run: Run, paper: Paper) -> Iterator[dict[str, Any]]:
    if (published := paper.trajectory) is not None:
        found = (figures_at_exit(each.analysis, published.nfe) for each in run.evaluations.values())
        ours = next(filter(None, found), {})
        for key, value in published.figures.items():
            yield {
                "Figure": f"Exit against endpoint: {EXIT_FIGURES[key].lower()}",
                "NFE": published.nfe,
                "Published": figure_text(key, value),
                "Ours": figure_text(key, ours.get(key)) or "not run",
                "Source": published.source,
            }
    if paper.gpu_hours is not None and len(hours := run.metric("device_hours")[1]):
        yield {
            "Figure": "Training device-hours",
            "Published": f"{paper.gpu_hours} (H200)",
            "Ours": f"{hours[-1]:.4g}",
        }


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "…"


def _warnings(run: Run, paper: Paper) -> Iterator[str]:
    noted = [each.departures for each in run.evaluations.values() if each.departures]
    if changes := {key: values for each in noted for key, values in each["changes"].items()}:
        listed = "; ".join(f"{key}: {_shown(was)} → {_shown(now)}" for key, (was, now) in changes.items())
        yield f"Not like for like: this run overrides the recipe {run.paper}. {listed}."
    if not noted:
        yield f"This run's settings are compared with the recipe {run.paper} once it has been evaluated."
    elif not run.config:
        yield "The weights came from --model, so how they were trained has not been compared with the recipe."
    if paper.caveat:
        yield paper.caveat


def published_tables(runs: Sequence[Run]) -> Iterator[Panel]:
    for run in runs:
        if (paper := run.published) is not None:
            rows = [*_score_rows(run, paper), *_other_rows(run, paper)]
            yield Table(f"{run.name} beside {paper.model}", rows, paper.citation, list(_warnings(run, paper)))
