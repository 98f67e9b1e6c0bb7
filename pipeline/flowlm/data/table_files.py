"""Rows of local JSONL, JSON, CSV, Parquet and text files, read as their authors wrote them."""

import csv
import gzip
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from flowlm.errors import FlowlmError, first_line

Row = dict[str, Any]
Located = tuple[str, Row]  # "FILE line N", and the row found there

_JSON, _CSV, _PARQUET = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet",)
TEXT_SUFFIX = ".txt"
SUFFIXES = (*_JSON, *_CSV, *_PARQUET, TEXT_SUFFIX)
_SEPARATORS = ",;\t|"


def suffix_of(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def column_key(name: str) -> str:
    """Column names count without their case and the spaces around them."""
    return name.strip().lower()


@lru_cache(maxsize=256)
def _column_keys(names: tuple[str, ...]) -> tuple[str, ...]:
    keys = tuple(map(column_key, names))
    for key in keys:
        if key and keys.count(key) > 1:
            raise ValueError(f"two columns are named '{key}'")
    return keys


def with_column_keys(row: Row) -> Row:
    return dict(zip(_column_keys(tuple(row)), row.values(), strict=True))


def with_nested_columns(row: Row) -> Row:
    """A cell that is an object also gives a column for each of its keys, such as `translation.de`."""
    objects = ((name, cell) for name, cell in row.items() if isinstance(cell, dict))
    return {column_key(f"{name}.{key}"): inner for name, cell in objects for key, inner in cell.items()} | row


def read_file(
    file: Path, header: list[str] | None, separator: str | None, *, whole_text: bool = False
) -> Iterator[Located]:
    import pyarrow

    suffix = suffix_of(file)
    try:
        if suffix in _PARQUET:
            yield from _parquet_rows(file)
            return
        # Universal newlines also turn CRLF inside a quoted cell into LF.
        with _open(file, "rt", encoding="utf-8-sig") as text:
            if suffix == TEXT_SUFFIX:
                yield from _text_rows(file, text, whole_text)
            elif suffix in _CSV:
                yield from _csv_rows(file, text, header, separator)
            else:
                yield from _json_rows(file, text)
    except UnicodeDecodeError as error:
        raise FlowlmError(f"{file} is not UTF-8 text ({error.reason}); save it as UTF-8") from error
    except (OSError, EOFError, ValueError, zlib.error, pyarrow.ArrowException) as error:
        raise FlowlmError(f"cannot read {file}: {first_line(error)}") from error


def _open(file: Path, mode: str, encoding: str | None = None) -> IO[Any]:
    opener: Any = gzip.open if file.suffix.lower() == ".gz" else open
    return opener(file, mode, encoding=encoding)


def _parquet_rows(file: Path) -> Iterator[Located]:
    from pyarrow.parquet import ParquetFile

    with _open(file, "rb") as data:
        batches = ParquetFile(data, pre_buffer=False).iter_batches(batch_size=2048)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{file} row {number}", with_column_keys(row)


def _text_rows(file: Path, text: IO[str], whole: bool) -> Iterator[Located]:
    """A row for each line that is not blank, or one for the file. Each ends in one line break."""
    for number, part in enumerate([text.read().lstrip("\n")] if whole else text, 1):
        # Joining files with `cat` leaves a byte-order mark at the start of each.
        part = part.lstrip("\ufeff").rstrip("\n")
        if part and not part.isspace():
            yield f"{file} line {number}", {"text": f"{part}\n"}


def _has_decimal_cell(row: Any) -> bool:
    return isinstance(row, dict) and float in map(type, row.values())


def _json_row(place: str, row: Any, as_written: Any) -> Located:
    """A cell such as 1.50 keeps its spelling; numbers nested in a cell stay numbers."""
    if not isinstance(row, dict):
        raise FlowlmError(f'{place}: a row must be a JSON object, such as {{"prompt": ..., "response": ...}}')
    if as_written is not None:
        row = {name: as_written[name] if type(cell) is float else cell for name, cell in row.items()}
    return place, with_column_keys(row)


def _parse_json(file: Path, text: str, first_line_number: int, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        line = first_line_number + error.lineno - 1
        raise FlowlmError(f"{file} line {line}: invalid JSON: {error.msg} (column {error.colno})") from error


def _json_rows(file: Path, text: IO[str]) -> Iterator[Located]:
    """One object a line, or one array of objects. Both are found under either extension."""
    for number, line in enumerate(text, 1):
        # Joining files with `cat` leaves a byte-order mark at the start of each.
        line = line.lstrip("\ufeff").strip()
        if line.startswith("["):
            yield from _json_array_rows(file, f"{line}\n{text.read()}", number)
        elif line == "{":
            raise FlowlmError(f"{file} line {number}: expected one object a line, or one array of objects")
        elif line:
            row = _parse_json(file, line, number)
            as_written = json.loads(line, parse_float=str) if _has_decimal_cell(row) else None
            yield _json_row(f"{file} line {number}", row, as_written)


def _json_array_rows(file: Path, document: str, first_line_number: int) -> Iterator[Located]:
    rows = _parse_json(file, document, first_line_number)
    as_written = json.loads(document, parse_float=str) if any(map(_has_decimal_cell, rows)) else None
    for index, row in enumerate(rows):
        yield _json_row(f"{file} row {index + 1}", row, as_written and as_written[index])


def _find_separator(file: Path, lines: list[str], header: list[str] | None) -> str:
    """The one separator that splits the first row: into `len(header)` cells, if the file has no header."""

    def fits(separator: str) -> bool:
        rows = (cells for cells in csv.reader(lines, delimiter=separator) if "".join(cells).strip())
        width = len(next(rows, []))
        return width > 1 if header is None else width == len(header)

    fitting = list(filter(fits, _SEPARATORS))
    if len(fitting) > 1 and (header is None or len(header) > 1):
        raise FlowlmError(
            f"{file}: both {fitting[0]!r} and {fitting[1]!r} split the first row; set `separator`"
        )
    return fitting[0] if fitting else "\t" if suffix_of(file) == ".tsv" else ","


def _csv_rows(
    file: Path, text: Iterable[str], header: list[str] | None, separator: str | None
) -> Iterator[Located]:
    csv.field_size_limit(2**31 - 1)
    top = list(itertools.islice(text, 200))
    if top and top[0].lower().startswith("sep=") and len(top[0]) == len("sep=;\n"):  # Excel's own hint
        separator, top[0] = separator or top[0][4], "\n"
    separator = separator or _find_separator(file, top, header)
    reader = csv.reader(itertools.chain(top, text), delimiter=separator, skipinitialspace=True, strict=True)
    keys = _column_keys(tuple(header)) if header else None
    start = 1
    try:
        for cells in reader:
            place, start = f"{file} line {start}", reader.line_num + 1
            if not any(map(str.strip, cells)):
                continue
            if keys is None:
                keys = _column_keys(tuple(cells))
            elif len(cells) < len(keys) or any(map(str.strip, cells[len(keys) :])):
                raise FlowlmError(
                    f"{place} has {len(cells)} cells and the header {len(keys)} ({', '.join(keys)[:80]}); "
                    f"the header must come first, and a cell that holds {separator!r} must be in quotes"
                )
            else:
                yield place, {key: cell for key, cell in zip(keys, cells, strict=False) if key}
    except csv.Error as error:
        raise FlowlmError(f"{file} line {start}: unbalanced quotes ({error})") from error
