"""A source of training rows: a table, which of its rows count, and which columns hold what."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from flowlm.data.table_files import Row, column_key
from flowlm.data.tables import Table, read_located_rows
from flowlm.errors import FlowlmError, suggest
from flowlm_prep.examples import Example, cell_text

_USUAL_PAIRS = (("prompt", "response"), ("question", "answer"), ("problem", "solution"), ("input", "output"))


class Source(Table):
    format: Literal["text"] = "text"
    prompt: str | None = None
    response: str | None = None
    weight: float = Field(1.0, gt=0)


def _columns(source: Source, place: str, row: Row) -> tuple[str, str]:
    if source.prompt and source.response:
        pair = column_key(source.prompt), column_key(source.response)
        for column in pair:
            if column not in row:
                raise FlowlmError(f"{place} has no column '{column}'; {suggest(column, row)}")
        return pair
    pairs = [pair for pair in _USUAL_PAIRS if set(pair) <= row.keys()]
    if len(pairs) != 1:
        raise FlowlmError(f"{place}: name the `prompt` and `response` columns among: {', '.join(row)}")
    return pairs[0]


def read_examples(source: Source, dropped: Counter[str]) -> Iterator[Example]:
    for place, row in read_located_rows(source):
        question, response = (cell_text(row, column).strip() for column in _columns(source, place, row))
        if question and response:
            yield Example(question, response)
        else:
            dropped["empty prompt or response"] += 1
