"""Reading a source: its selected rows as examples, and a count of those that were not."""

import fnmatch
import re
from collections.abc import Iterator, Sequence
from typing import Any

from flowlm.data.table_files import Row, column_key, with_nested_columns
from flowlm.data.tables import check_table, declared_columns, first_rows_of, is_on_hub, read_located_rows
from flowlm.data.text import document_in, text_column
from flowlm.errors import FlowlmError
from flowlm_prep.columns import Columns, Source, filtered_columns, find_columns, require_columns
from flowlm_prep.examples import BadCell, Dropped, Example, cell_text, unpacked
from flowlm_prep.formats import make_example
from flowlm_prep.report import Tally


def _any_of(patterns: Sequence[str | int]) -> re.Pattern[str]:
    return re.compile("|".join(fnmatch.translate(str(pattern)) for pattern in patterns))


class _Filters:
    def __init__(self, source: Source) -> None:
        self._patterns = {
            column_key(column): _any_of(allowed if isinstance(allowed, list) else [allowed])
            for column, allowed in source.where.items()
        }
        self._minimums = [(path.split("."), minimum) for path, minimum in source.at_least.items()]

    def refusal(self, row: Row) -> str | None:
        for column, pattern in self._patterns.items():
            if not pattern.fullmatch(cell_text(row, column)):
                return f"not selected by {column}"
        cells: Row = {}
        for (column, *keys), minimum in self._minimums:
            if column not in cells:
                cells[column] = unpacked(row[column_key(column)])
            if not _score(cells[column], keys) >= minimum:
                return f"low {column}"
        return None


def _score(value: Any, keys: list[str]) -> float:
    """The number under `keys`, bare or as `{"score": ...}`."""
    try:
        for key in keys:
            value = value[key]
        return float(value["score"] if isinstance(value, dict) else value)
    except (KeyError, TypeError, ValueError) as error:
        raise Dropped(f"no score {'.'.join(keys)}".strip()) from error


def read_examples(source: Source, tally: Tally) -> Iterator[Example | None]:
    """One item a row: None where it is left out, so that a caller can show progress through a filter."""
    filters = _Filters(source)
    columns: Columns | None = None
    is_nested = "." in f"{source.prompt}{source.response}{source.answer}{source.choices}{list(source.where)}"
    for place, row in read_located_rows(source):
        row = with_nested_columns(row) if is_nested else row
        columns = columns or find_columns(source, row, place)
        require_columns(columns.needed, row, place)
        tally.read += 1
        example = None
        try:
            if refusal := filters.refusal(row):
                tally.set_aside[refusal] += 1
            else:
                example = make_example(row, columns, source.format)
        except Dropped as reason:
            tally.dropped[str(reason)] += 1
        except BadCell as error:
            raise FlowlmError(f"{place}: {error}") from error
        yield example
    if columns is None:
        raise FlowlmError(f"{source.path} has no rows")


def read_texts(source: Source, tally: Tally) -> Iterator[str | None]:
    """As `read_examples`, for plain text."""
    filters, filtered = _Filters(source), filtered_columns(source)
    column = None
    for place, row in read_located_rows(source):
        column = column or text_column(source, row, place)
        tally.read += 1
        document = None
        try:
            require_columns(filtered, row, place)
            if refusal := filtered and filters.refusal(row):
                tally.set_aside[refusal] += 1
            elif not (document := document_in(row, column, source.detokenizer, place)):
                tally.set_aside["blank"] += 1
        except Dropped as reason:
            tally.dropped[str(reason)] += 1
        except BadCell as error:
            raise FlowlmError(f"{place}: {error}") from error
        yield document
    if column is None:
        raise FlowlmError(f"{source.path} has no text")


def check_source(source: Source, *, packed: bool) -> None:
    """Look at the first row. Not a Hub table's, so that a prepared recipe needs no network."""
    check_table(source)
    if not is_on_hub(source):
        next((read_texts if packed else read_examples)(first_rows_of(source), Tally(source.path)))


def check_hub_columns(source: Source, *, packed: bool) -> None:
    """Compare with the dataset's card, before what may be a long download."""
    if is_on_hub(source) and (columns := declared_columns(source)):
        if packed:
            needed = [text_column(source, columns, source.path), *filtered_columns(source)]
            require_columns(needed, columns, source.path)
        else:
            find_columns(source, columns, source.path)
