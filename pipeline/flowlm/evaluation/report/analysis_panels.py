"""Panels from analysis.json."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flowlm.evaluation.report.panels import Axis, Chart, Line, Panel, Table, percent
from flowlm.evaluation.report.runs import Run
from flowlm.evaluation.report.score_panels import by_evaluation

_EXIT = Axis("NFE at exit", log=True)
_SHARE = Axis("share", percent=True)

EXIT_FIGURES = {
    "samples": "Samples",
    "t": "Exit time",
    "accuracy": "Accuracy",
    "answer_agreement": "Same answer",
    "response_agreement": "Same response",
    "incorrect_to_correct": "Incorrect → correct",
    "correct_to_incorrect": "Correct → incorrect",
    "net_change": "Net change, points",
}

# Title, vertical axis, each line's key and label, and a note.
_BY_EXIT = (
    (
        "Accuracy by exit",
        Axis("accuracy", percent=True),
        {"accuracy": ""},
        "One run over the master grid, decoded at each exit. The dotted rule is the evaluation's own NFE.",
    ),
    (
        "Agreement with the endpoint",
        _SHARE,
        {"answer_agreement": "answer", "response_agreement": "complete response"},
        "Samples whose exit gives what the finished trajectory gives, right or wrong.",
    ),
    (
        "Endpoint error",
        Axis("RMS error"),
        {"text_error": "text", "reg_error": "REG"},
        "From the clean prediction to the final state, over the whole canvas after the prompt.",
    ),
    (
        "Flips between exit and endpoint",
        Axis("samples"),
        {"incorrect_to_correct": "incorrect → correct", "correct_to_incorrect": "correct → incorrect"},
        "What finishing the trajectory would mend, and what it would spoil.",
    ),
    (
        "Decoder margin",
        Axis("logits"),
        {"margin_median": "median", "margin_q1": "lower quartile"},
        "The smallest lead of a winning token over the next best, through the first EOS.",
    ),
)


def figures_at_exit(analysis: Mapping[str, Any] | None, nfe: int) -> dict[str, float | None]:
    """Empty if the trajectory was not decoded there."""
    trajectory = (analysis or {}).get("trajectory")
    if trajectory is None or nfe not in trajectory["nfe"]:
        return {}
    at = trajectory["nfe"].index(nfe)
    columns = {key: trajectory.get(key) for key in EXIT_FIGURES}
    figures = {key: value[at] if isinstance(value, list) else value for key, value in columns.items()}
    return figures | {"net_change": trajectory["accuracy"][-1] - trajectory["accuracy"][at]}


def figure_text(key: str, value: float | None) -> str | None:
    if value is None or key.endswith(("accuracy", "agreement")):
        return percent(value)
    return {"t": f"{value:.4f}", "net_change": f"{100 * value:+.2f}"}.get(key, f"{value:,.0f}")


def _analyses(runs: Sequence[Run], part: str) -> Iterator[tuple[str, list[tuple[Run, dict[str, Any]]]]]:
    """Analyses that have `part`, by evaluation. Titles get a suffix where there are several."""
    groups = {
        title: [(run, each.analysis) for run, each in group if each.analysis and part in each.analysis]
        for title, group in by_evaluation(runs).items()
    }
    filled = {title: group for title, group in groups.items() if group}
    return ((f": {title}" if len(filled) > 1 else "", group) for title, group in filled.items())


def _lines(results: Sequence[tuple[Run, Mapping[str, Any]]], x: str, labels: Mapping[str, str]) -> list[Line]:
    return [
        Line(run, result[x], result[key], label)
        for run, result in results
        for key, label in labels.items()
        if result[key] is not None
    ]


def exit_tables(runs: Sequence[Run]) -> Iterator[Panel]:
    for suffix, group in _analyses(runs, "trajectory"):
        rows = []
        for run, analysis in group:
            nfe = analysis["settings"]["sampler"]["nfe"]
            figures = {EXIT_FIGURES[k]: figure_text(k, v) for k, v in figures_at_exit(analysis, nfe).items()}
            rows.append({"Run": run, "NFE": f"{nfe} of {analysis['trajectory']['nfe'][-1]}", **figures})
        note = "Pairs that share their starting noise, with Euler steps. Changes go from exit to endpoint."
        yield Table(f"The exit against its endpoint{suffix}", rows, note)


def trajectory_charts(runs: Sequence[Run]) -> Iterator[Panel]:
    for suffix, group in _analyses(runs, "trajectory"):
        results = [(run, analysis["trajectory"]) for run, analysis in group]
        own_exits = [analysis["settings"]["sampler"]["nfe"] for _, analysis in group]
        for title, axis, labels, note in _BY_EXIT:
            yield Chart(title + suffix, _EXIT, axis, _lines(results, "nfe", labels), note, own_exits)
        yield Chart(
            f"Settling by position{suffix}",
            Axis("position in the response", percent=True),
            Axis("mean NFE"),
            _lines([(run, result["settling"]) for run, result in results], "position", {"mean_nfe": ""}),
            "The first exit from which a token stays what it is at the endpoint.",
        )


def recovery_charts(runs: Sequence[Run]) -> Iterator[Panel]:
    labels = {"accuracy": "answer", "whole_response": "complete response", "token_accuracy": "tokens"}
    for suffix, group in _analyses(runs, "recovery"):
        results = [(run, analysis["recovery"]) for run, analysis in group]
        left_out = "".join(
            f" Too long for the canvas, and left out: {count} of {run.name}'s problems."
            for run, result in results
            if (count := result["problems_too_long"])
        )
        yield Chart(
            f"Recovery of a gold response{suffix}",
            Axis("time t (0 is pure noise)"),
            Axis("recovered", percent=True),
            _lines(results, "t", labels),
            "Encoded, corrupted, denoised once and decoded. This is not solving from the prompt." + left_out,
        )
