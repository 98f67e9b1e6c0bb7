"""Panels for tasks that are measured and not marked: perplexities, ROUGE, BLEU, LangFlow's schedule."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flowlm.evaluation.report.panels import Axis, Chart, Line, Panel, Table
from flowlm.evaluation.report.runs import Run
from flowlm.evaluation.report.score_panels import NFE, by_evaluation, lines_against_nfe

_NAMES = {
    "gen_ppl": "Generative perplexity",
    "rougeL": "ROUGE-L",
    "bleu": "BLEU",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
}


def _name(metric: str) -> str:
    own = metric.removeprefix("real_")
    return _NAMES.get(own, own.replace("_", " ").capitalize()) + (", real text" if own != metric else "")


def _figures(scores: Mapping[str, Any]) -> Iterator[tuple[str, str | None]]:
    spreads = scores.get("metrics_sd") or scores.get("standard_error") or {}
    for metric, value in scores["metrics"].items():
        spread = f" ± {spreads[metric]:.2g}" if spreads.get(metric) else ""
        yield _name(metric), None if value is None else f"{value:.4g}{spread}"


def metric_tables(runs: Sequence[Run]) -> Iterator[Panel]:
    for title, group in by_evaluation(runs).items():
        measured = [(run, evaluated.scores) for run, evaluated in group if "metrics" in evaluated.scores]
        rows = [
            {
                "Run": run,
                **dict(_figures(scores)),
                "NFE": scores["settings"].get("nfe"),
                "Kind": scores.get("kind"),
            }
            for run, scores in measured
        ]
        over_rows = any("standard_error" in scores for _, scores in measured)
        yield Table(
            title, rows, f"± is the standard {'error over rows' if over_rows else 'deviation over seeds'}."
        )


def metrics_against_nfe(runs: Sequence[Run]) -> Iterator[Panel]:
    for title, group in by_evaluation(runs).items():
        metrics = dict.fromkeys(
            metric for _, evaluated in group for metric in evaluated.scores.get("metrics", ())
        )
        for metric in (metric for metric in metrics if not metric.startswith("real_")):
            lines = []
            for run, evaluated in group:
                lines += lines_against_nfe(run, evaluated, metric)
                for real in lines_against_nfe(run, evaluated, f"real_{metric}")[:1]:
                    lines.append(Line(run, real.x, real.y, "real text"))
            if any(len(line.x) > 1 for line in lines):
                yield Chart(f"{_name(metric)} against NFE: {title}", NFE, Axis(_name(metric)), lines)


def loss_against_gamma(runs: Sequence[Run]) -> Iterator[Panel]:
    for title, group in by_evaluation(runs).items():
        lines = [
            Line(run, curve["gamma"], curve[key], detail)
            for run, evaluated in group
            if (curve := evaluated.scores.get("loss_by_gamma"))
            for key, detail in (("measured", "measured"), ("fitted", "fitted Gumbel curve"))
        ]
        note = "Training draws gamma in proportion to the slope of the fitted curve. Large gamma is noisy."
        yield Chart(f"Loss against gamma: {title}", Axis("gamma"), Axis("nats a token"), lines, note)
