"""Figures as aligned plain text."""

from collections.abc import Iterable, Mapping
from typing import Any


def figure(value: Any) -> str:
    """Three significant digits, or all those before the point."""
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"
    return str(value)


def table(rows: Iterable[Mapping[str, Any]], titles: Mapping[str, str]) -> str:
    """`titles` gives the columns, by key."""
    lines = [list(titles.values()), *([figure(row.get(key)) for key in titles] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  " + "  ".join(map(str.rjust, line, widths)) for line in lines)
