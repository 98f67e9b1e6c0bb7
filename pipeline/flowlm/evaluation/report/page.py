"""The page: which panels it has, in which order, and writing it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from flowlm.errors import FlowlmError
from flowlm.evaluation.report import (
    analysis_panels,
    published_panels,
    sample_panels,
    score_panels,
    text_panels,
    training_panels,
)
from flowlm.evaluation.report.panels import Chart, Panel, colour_of
from flowlm.evaluation.report.published import Paper
from flowlm.evaluation.report.runs import Run, open_runs
from flowlm.storage import write_text

REPORT_FILE = "report.html"

SECTIONS: dict[str, Sequence[Callable[[Sequence[Run]], Iterable[Panel]]]] = {
    "Overview": (training_panels.progress_table, score_panels.headline_table, text_panels.metric_tables),
    "Published": (published_panels.published_tables,),
    "Accuracy": (
        score_panels.accuracy_against_nfe,
        score_panels.accuracy_against_cost,
        score_panels.pass_at_k,
    ),
    "Text": (text_panels.metrics_against_nfe, text_panels.loss_against_gamma),
    "Training": (training_panels.loss_curves, training_panels.optimizer_and_speed),
    "Analyses": (
        analysis_panels.exit_tables,
        analysis_panels.trajectory_charts,
        analysis_panels.recovery_charts,
    ),
    "Samples": (sample_panels.samples,),
}


def collect_panels(runs: Sequence[Run]) -> dict[str, list[Panel]]:
    """By section, without empty panels or sections."""
    sections = {
        title: [panel for make in makers for panel in make(runs) if panel]
        for title, makers in SECTIONS.items()
    }
    return {title: panels for title, panels in sections.items() if panels}


def render(runs: Sequence[Run]) -> str:
    sections = collect_panels(runs)
    has_charts = any(isinstance(panel, Chart) for panels in sections.values() for panel in panels)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.tests["run"] = lambda value: isinstance(value, Run)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    page = template.render(
        runs=runs,
        sections=sections,
        colour_of=colour_of,
        plotly=Markup(get_plotlyjs()) if has_charts else None,
        version=version("flowlm"),
    )
    return page.encode(errors="replace").decode()  # JSON can spell half an emoji, and UTF-8 cannot


def write_report(paths: Sequence[Path], papers: Mapping[str, Paper], out: Path | None = None) -> Path:
    """`out` defaults to report.html in a lone run's folder, and in the working folder for several."""
    if out is not None and out.suffix.lower() not in (".html", ".htm"):
        raise FlowlmError(f"--out names the page to write, so it must end in .html: {out}")
    runs = open_runs(paths, papers)
    out = out or (paths[0] if len(runs) == 1 else Path()) / REPORT_FILE
    if out.is_dir():
        raise FlowlmError(f"cannot write the report to {out}: it is a folder")
    write_text(out, render(runs))
    return out
