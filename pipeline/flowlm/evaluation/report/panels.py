"""The kinds of panel that the page can show. An empty one is false, and is left off the page."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any, ClassVar, NamedTuple

from flowlm.evaluation.report.runs import Run

COLOURS = ("#2563eb", "#ea580c", "#059669", "#c026d3", "#ca8a04", "#0891b2", "#dc2626", "#64748b")
# In pixels, drawn and left out in turn.
_DASHES = ((), (6, 4), (2, 3), (10, 3, 2, 3), (12, 6), (6, 3, 2, 3, 2, 3))
_MARKED_POINTS = 40


def colour_of(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


@dataclass(frozen=True)
class Line:
    run: Run
    x: Sequence[float]
    y: Sequence[float]
    detail: str = ""  # tells apart the lines of one run
    spread: Sequence[float | None] | None = None  # half of each error bar
    is_published: bool = False


class Stroke(NamedTuple):
    line: Line
    label: str
    colour: str
    dashes: tuple[int, ...]


@dataclass(frozen=True)
class Axis:
    title: str
    log: bool = False
    percent: bool = False  # the values are fractions

    def layout(self, values: Sequence[float]) -> dict[str, Any]:
        layout: dict[str, Any] = {
            "title": {"text": escape(self.title, quote=False), "standoff": 8},
            "gridcolor": "#edf0f4",
            "linecolor": "#cbd5e1",
            "zeroline": False,
            "automargin": True,
            "nticks": 7,
        }
        if self.percent:
            return layout | {"tickformat": ".1~%", "hoverformat": ".2%", "rangemode": "nonnegative"}
        if not self.log or min(values) <= 0:
            return layout | {"hoverformat": ".4~g"}
        layout |= {"type": "log", "tickformat": ".4~g"}
        if all(isinstance(value, int) for value in values):  # counts, such as NFE: tick where they double
            doublings = [1 << power for power in range(int(max(values)).bit_length())]
            layout["tickvals"] = sorted({*doublings, *values}) if len(set(values)) < 4 else doublings
        elif 5 < max(values) / min(values) < 300:
            layout["dtick"] = "D2"  # at 1, 2 and 5; Plotly's own choice of every digit overlaps
        return layout


@dataclass(frozen=True)
class Chart:
    kind: ClassVar[str] = "chart"

    title: str
    x: Axis
    y: Axis
    lines: Sequence[Line]
    note: str = ""
    marks: Sequence[float] = ()  # x values that get a vertical rule

    def __bool__(self) -> bool:
        return bool(self.strokes())

    def strokes(self) -> list[Stroke]:
        """Colour tells runs apart, and dashes their lines. A lone run's lines take the colours too."""
        lines = [line for line in self.lines if len(line.x)]
        details = list(dict.fromkeys(line.detail for line in lines))
        strokes = []
        for line in lines:
            number, is_alone = details.index(line.detail), line.run.is_alone
            parts = [line.run.name * (not is_alone or not line.detail), line.detail]
            label = ", ".join(filter(None, [*parts, "published" * line.is_published]))
            dashes = _DASHES[(number + line.run.index // len(COLOURS)) % len(_DASHES)]
            strokes.append(Stroke(line, label, colour_of(number if is_alone else line.run.index), dashes))
        return strokes

    def figure(self) -> dict[str, Any]:
        """For Plotly.newPlot."""
        rule = {"type": "line", "yref": "paper", "y0": 0, "y1": 1}
        rule["line"] = {"color": "#64748b", "width": 1, "dash": "dot"}
        return {
            "data": [_trace(stroke) for stroke in self.strokes()],
            "layout": {
                "xaxis": self.x.layout([x for line in self.lines for x in line.x]),
                "yaxis": self.y.layout([y for line in self.lines for y in line.y]),
                "shapes": [{**rule, "x0": x, "x1": x} for x in sorted(set(self.marks))],
                "margin": {"l": 48, "r": 12, "t": 8, "b": 40},
                "font": {"family": "system-ui, sans-serif", "size": 11, "color": "#475569"},
                "showlegend": False,
                "hoverlabel": {"namelength": -1},
            },
            "config": {"responsive": True, "displayModeBar": False},
        }


def _trace(stroke: Stroke) -> dict[str, Any]:
    line = stroke.line
    trace: dict[str, Any] = {
        "name": escape(stroke.label, quote=False),  # Plotly reads tags in text
        "x": list(line.x),
        "y": list(line.y),
        "mode": "lines+markers" if len(line.x) <= _MARKED_POINTS else "lines",
        "line": {"color": stroke.colour, "width": 1.8, "dash": ",".join(f"{n}px" for n in stroke.dashes)},
        "marker": {"size": 5},
        "cliponaxis": False,
    }
    if line.is_published:
        trace |= {"mode": "markers", "marker": {"symbol": "diamond-open", "size": 9, "color": stroke.colour}}
    if line.spread and any(line.spread):
        trace["error_y"] = {"array": [half or 0 for half in line.spread], "thickness": 1, "width": 3}
    return trace


@dataclass(frozen=True)
class Table:
    kind: ClassVar[str] = "table"

    title: str
    rows: Sequence[dict[str, Any]]  # by column; a Run shows as its name and colour
    note: str = ""
    warnings: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.rows)

    def columns(self) -> list[str]:
        """Those with a value in some row."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) is not None for row in self.rows)]


class Response(NamedTuple):
    run: Run
    text: str
    is_correct: bool | None


@dataclass(frozen=True)
class Samples:
    kind: ClassVar[str] = "samples"

    title: str
    questions: list[tuple[str, list[Response]]] = field(default_factory=list)
    note: str = ""

    def __bool__(self) -> bool:
        return bool(self.questions)


Panel = Chart | Table | Samples


def percent(fraction: float | None) -> str | None:
    return None if fraction is None else f"{fraction:.2%}"
