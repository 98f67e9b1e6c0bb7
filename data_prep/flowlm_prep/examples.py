"""What a source's row becomes, and how its cells are read."""

import json
from dataclasses import dataclass
from typing import Any

from flowlm.data.table_files import Row
from flowlm.errors import FlowlmError


@dataclass(slots=True)
class Example:
    """A prompt and its response, before the templates."""

    prompt: str
    response: str
    parts: tuple[str, ...] = ()  # the pieces of a composed prompt that can each be a question
    origin: str = ""  # the question that this one was derived from
    agreed_answer: str | None = None  # every row with this prompt must give the same one


class Dropped(Exception):
    """A row is unfit for training. The message is the reason under which it is counted."""


class BadCell(FlowlmError):
    """A cell has the wrong shape, so the settings are probably wrong. The reader adds the row's place."""


def as_text(cell: Any, column: str) -> str:
    if isinstance(cell, list | dict | bytes):
        raise BadCell(f"column '{column}' holds a {type(cell).__name__}, not text")
    text = "" if cell is None else str(cell)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:  # half of an emoji, which JSON can spell and no tokenizer takes
            raise Dropped("broken Unicode") from error
    return (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text).strip()


def cell_text(row: Row, column: str) -> str:
    return as_text(row[column], column)


def unpacked(cell: Any) -> Any:
    """Lists and objects are often stored as JSON text, and CSV has no other way to hold them."""
    if isinstance(cell, str):
        try:
            return json.loads(cell)
        except ValueError:
            return cell
    return cell
