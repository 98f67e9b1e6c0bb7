"""Plain text: a table's rows as documents."""

from collections.abc import Collection, Iterator

from flowlm.data.detokenizers import Detokenizer, detokenize
from flowlm.data.table_files import Row, column_key
from flowlm.data.tables import Table, read_located_rows
from flowlm.errors import FlowlmError, suggest

_USUAL_COLUMNS = ("text", "content", "document", "article", "sentence")


class TextSource(Table):
    """A table with a document in each row. docs/data.md explains each key."""

    text: str | None = None  # the column; None: the usual one
    detokenizer: Detokenizer | None = None


def text_column(source: TextSource, present: Collection[str], place: str) -> str:
    if source.text:
        return column_key(source.text)
    usual = [column for column in _USUAL_COLUMNS if column in present]
    if usual[:1] != ["text"] and len(usual) != 1:
        raise FlowlmError(
            f"{place} has no usual text column; set `text` to one of: {', '.join(sorted(present))[:200]}"
        )
    return usual[0]


def document_in(row: Row, column: str, detokenizer: Detokenizer | None, place: str) -> str:
    """Empty for a blank row. White space is kept, since it may be all that parts two documents."""
    if column not in row:
        raise FlowlmError(f"{place} has no column '{column}'; {suggest(column, row)}")
    cell = row[column]
    if isinstance(cell, list | dict | bytes):
        raise FlowlmError(f"{place}: column '{column}' holds a {type(cell).__name__}, not text")
    text = "" if cell is None else str(cell)
    if text.isspace() or not text:
        return ""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not text.isascii():
        text = text.encode(errors="replace").decode()  # JSON can spell half an emoji; no tokenizer takes it
    return detokenize(text, detokenizer) if detokenizer else text


def read_documents(source: TextSource) -> Iterator[str]:
    column = None
    for place, row in read_located_rows(source):
        column = column or text_column(source, row, place)
        if document := document_in(row, column, source.detokenizer, place):
            yield document
