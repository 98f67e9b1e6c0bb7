"""What a source's row becomes, and how its cells are read."""

from dataclasses import dataclass
from typing import Any

from flowlm.errors import FlowlmError


@dataclass(slots=True)
class Example:
    """A question and its response, before the templates."""

    question: str
    response: str
    agreed_answer: str | None = None  # every row of this question must give the same one
    origin: str | None = None  # the question that this one was derived from


class Dropped(Exception):
    """A row is unfit for training. The message is the reason under which it is counted."""


class BadCell(FlowlmError):
    """A cell has the wrong shape, so the columns are probably misnamed. The reader adds the row's place."""


def cell_text(row: dict[str, Any], column: str) -> str:
    cell = row[column]
    if isinstance(cell, str):
        return cell.replace("\r\n", "\n")
    if isinstance(cell, list | dict | bytes):
        raise BadCell(f"column '{column}' holds a {type(cell).__name__}, not text")
    return "" if cell is None else str(cell)
