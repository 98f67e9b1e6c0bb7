"""Panels from metrics.jsonl."""

from collections.abc import Iterator, Sequence

import numpy as np

from flowlm.evaluation.report.panels import Axis, Chart, Line, Panel, Table
from flowlm.evaluation.report.runs import Run

_MAX_POINTS = 300
_OTHER_METRICS = {
    "grad_norm": ("Gradient norm", Axis("norm", log=True)),
    "lr": ("Learning rate", Axis("rate")),
    "rows_per_s": ("Speed", Axis("rows a second")),
    "mfu": ("Share of the devices' peak FLOP/s", Axis("MFU", percent=True)),
}


def metric_curve(run: Run, metric: str, detail: str = "") -> Line:
    """A long log is averaged over runs of neighbouring records."""
    steps, values = run.metric(metric)
    if len(steps) > _MAX_POINTS:
        edges = np.linspace(0, len(steps), _MAX_POINTS + 1).astype(int)
        steps, values = (np.add.reduceat(each, edges[:-1]) / np.diff(edges) for each in (steps, values))
    return Line(run, steps.tolist(), values.tolist(), detail)


def _progress(run: Run) -> dict[str, object]:
    status, last = run.folder.status(), run.records[-1] if run.records else {}
    step = last.get("step", status["step"] if status else 0)
    if not (status or last or run.config):
        return {"Run": run, "State": "evaluation only"}
    return {
        "Run": run,
        "State": "trained" if status and status["step"] == status["steps"] else "unfinished",
        "Steps": f"{step:,} of {status['steps']:,}" if status else f"{step:,}",
        "Epochs": f"{last['epoch']:.1f}" if "epoch" in last else None,
        "Last loss": None if last.get("loss") is None else f"{last['loss']:.4g}",
        "Device-hours": f"{last['device_hours']:.4g}" if "device_hours" in last else None,
        "Skipped steps": last.get("skipped_steps") or None,
    }


def progress_table(runs: Sequence[Run]) -> Iterator[Panel]:
    yield Table("Runs", [_progress(run) for run in runs])


def loss_curves(runs: Sequence[Run]) -> Iterator[Panel]:
    logged = dict.fromkeys(name.removeprefix("validation_") for run in runs for name in run.metric_names)
    for name in (name for name in logged if name.startswith("loss")):
        kinds = {"training": name, "validation": f"validation_{name}"}
        lines = [metric_curve(run, metric, detail) for detail, metric in kinds.items() for run in runs]
        yield Chart("Loss" if name == "loss" else name, Axis("step"), Axis("loss", log=True), lines)


def optimizer_and_speed(runs: Sequence[Run]) -> Iterator[Panel]:
    for name, (title, axis) in _OTHER_METRICS.items():
        yield Chart(title, Axis("step"), axis, [metric_curve(run, name) for run in runs])
