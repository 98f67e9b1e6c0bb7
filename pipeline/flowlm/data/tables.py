"""Tables of rows: local files, Hub datasets and the generated corpus."""

import glob
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import Field, model_validator

from flowlm.config import Section
from flowlm.data.arithmetic import arithmetic_rows, sum_rows
from flowlm.data.markov import markov_rows
from flowlm.data.table_files import (
    SUFFIXES,
    TEXT_SUFFIX,
    Located,
    Row,
    column_key,
    read_file,
    suffix_of,
    with_column_keys,
)
from flowlm.digests import fingerprint, input_checksum
from flowlm.errors import FlowlmError, first_line, suggest

_SYNTHETIC = {
    "synthetic:arithmetic": arithmetic_rows,
    "synthetic:sums": sum_rows,
    "synthetic:markov": markov_rows,
}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SPLIT_NAMES = {"train", "test", "validation", "valid", "val", "dev"}


class Table(Section):
    """Where rows come from. A bare string stands for `{path: ...}`."""

    path: str = Field(min_length=1)  # a file, glob, folder, Hub dataset id or synthetic:arithmetic
    name: str | None = None  # a Hub dataset's configuration
    split: str = "train"
    revision: str | None = None
    last: int | None = Field(default=None, gt=0)  # only the last rows
    all_but_last: int | None = Field(default=None, gt=0)
    limit: int | None = Field(default=None, gt=0)  # only the first of the rows
    document: Literal["line", "file"] = "line"  # what a row of a .txt file is
    header: list[str] | None = Field(default=None, min_length=1)  # for CSV files that have none
    separator: str | None = Field(default=None, min_length=1, max_length=1)

    @model_validator(mode="before")
    @classmethod
    def _from_bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_end(self) -> Self:
        if self.last and self.all_but_last:
            raise ValueError("give either `last` or `all_but_last`")
        return self


TableT = TypeVar("TableT", bound=Table)


def is_on_hub(table: Table) -> bool:
    path = Path(table.path)
    return bool(_HUB_ID.fullmatch(table.path)) and not path.exists() and suffix_of(path) not in SUFFIXES


def check_table(table: Table) -> None:
    """Raise if the rows are not there. Reads none of them, and needs no network for a pinned Hub table."""
    if table.path.startswith("synthetic:"):
        _synthetic_rows(table)
    elif is_on_hub(table):
        _hub_commit(table)
    else:
        _files(table)


def table_identity(table: Table, cache_dir: Path) -> str:
    """Changes whenever the rows do, and not when files merely move."""
    if table.path.startswith("synthetic:"):
        content: Any = _synthetic_rows(table)
    elif is_on_hub(table):
        content = [table.path, table.name, table.split, _hub_commit(table)]
    else:
        content = [[suffix_of(file), input_checksum(file, cache_dir)] for file in _files(table)]
    selection = [table.last, table.all_but_last, table.limit]
    return fingerprint([content, selection, table.header, table.separator, table.document])


def read_rows(table: Table) -> Iterator[Row]:
    """The rows in order, with column names in lower case."""
    return (row for _, row in read_located_rows(table))


def read_located_rows(table: Table) -> Iterator[Located]:
    """Each row after its place, such as "train.csv line 7", for messages."""
    if is_on_hub(table):
        return itertools.islice(_hub_rows(table), table.limit)
    rows = _local_rows(table)
    if table.last or table.all_but_last:
        # Reading twice keeps none of the rows in memory.
        span = _span(table, sum(1 for _ in _local_rows(table)))
        rows = itertools.islice(rows, span.start, span.stop)
    return itertools.islice(rows, table.limit)


def first_rows_of(table: TableT) -> TableT:
    """For a quick look at the columns, which finding a table's end would make slow."""
    return table.model_copy(update={"last": None, "all_but_last": None})


def _span(table: Table, count: int) -> range:
    end = table.last or table.all_but_last or 0
    if end >= count + bool(table.last):
        key = "last" if table.last else "all_but_last"
        raise FlowlmError(f"{table.path} has only {count:,} rows, and `{key}` is {end:,}")
    return range(count - end, count) if table.last else range(count - end)


def _local_rows(table: Table) -> Iterator[Located]:
    if table.path.startswith("synthetic:"):
        return ((f"{table.path} row {n}", row) for n, row in enumerate(_synthetic_rows(table), 1))
    return itertools.chain.from_iterable(
        read_file(file, table.header, table.separator, whole_text=table.document == "file")
        for file in _files(table)
    )


def _synthetic_rows(table: Table) -> list[dict[str, str]]:
    if table.path not in _SYNTHETIC:
        raise FlowlmError(f"there is no corpus '{table.path}'; {suggest(table.path, _SYNTHETIC)}")
    return _SYNTHETIC[table.path](table.split)


def _files(table: Table) -> list[Path]:
    path = Path(table.path).expanduser()
    if path.is_dir():
        is_hub_copy = table.name and (path / table.name).is_dir()
        return _files_of_split(path / str(table.name) if is_hub_copy else path, table.split)
    if path.exists():
        files = [path]
    elif any(wildcard in table.path for wildcard in "*?["):
        matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 (Path.glob refuses absolute patterns)
        files = sorted(file for file in map(Path, matches) if file.is_file())
        if not files:
            raise FlowlmError(f"no file matches {table.path}")
    else:
        raise FlowlmError(f"no such file or folder: {table.path}")
    for file in files:
        if suffix_of(file) not in SUFFIXES:
            raise FlowlmError(
                f"cannot read {file}: a table must be {', '.join(SUFFIXES)}, or one of them as .gz"
            )
    return files


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", name.lower()))


def _files_of_split(folder: Path, split: str) -> list[Path]:
    """All of a folder's tables, unless their names tell splits apart: test files are never trained on."""
    found = sorted(file.relative_to(folder) for file in folder.rglob("*") if suffix_of(file) in SUFFIXES)
    names = [file.as_posix() for file in found if not any(part.startswith(".") for part in file.parts)]
    # Beside tables, a .txt file is a licence or a note.
    names = [name for name in names if suffix_of(Path(name)) != TEXT_SUFFIX] or names
    if not names:
        raise FlowlmError(f"{folder} holds no {', '.join(SUFFIXES)} files")
    if suffix_of(Path(names[0])) == TEXT_SUFFIX:
        # Documents have titles, and one called "night train" is not the training split.
        of_a_split = [name for name in names if (_SPLIT_NAMES | _words(split)) & _words(name)]
        if 0 < len(of_a_split) < len(names):
            raise FlowlmError(
                f"in {folder}, only some files are named like a split, such as {of_a_split[0]}; "
                f"name one file, or use a glob such as '{folder}/**/*.txt'"
            )
    # The Hub's own naming comes first, so that "train" does not also take "train_5M".
    hub_style = re.compile(rf"(^|/){re.escape(split)}([/.]|-\d+-of-)", re.IGNORECASE)
    chosen = list(filter(hub_style.search, names)) or [n for n in names if _words(split) <= _words(n)]
    if not chosen and (splits := _SPLIT_NAMES & _words(" ".join(names))):
        raise FlowlmError(
            f"{folder} has files for {', '.join(sorted(splits))} but not '{split}'; set `split` or use a glob"
        )
    return [folder / name for name in chosen or names]


@contextmanager
def _hub_errors(table: Table) -> Iterator[None]:
    try:
        yield
    except FlowlmError:
        raise
    except Exception as error:
        raise FlowlmError(
            f"'{table.path}' is not a local path, and loading it from the Hub failed: {first_line(error)}"
        ) from error


def _hub_commit(table: Table) -> str:
    """Needs no network for a commit, or for a branch that was resolved on this machine before."""
    from huggingface_hub import resolve_revision

    with _hub_errors(table):
        return resolve_revision(table.path, repo_type="dataset", revision=table.revision).resolved


def declared_columns(table: Table) -> list[str]:
    """A Hub table's columns according to its card, which may name none. Downloads no rows."""
    import datasets

    with _hub_errors(table):
        builder = datasets.load_dataset_builder(table.path, table.name, revision=_hub_commit(table))
    features = builder.info.features or datasets.Features()
    return [column_key(name) for name in {**features, **features.flatten()}]


def _hub_rows(table: Table) -> Iterator[Located]:
    import datasets

    needs_end = bool(table.last or table.all_but_last)
    with _hub_errors(table):
        # A few rows are streamed. A whole split is downloaded, which resumes and is kept for other recipes.
        dataset = datasets.load_dataset(
            table.path,
            table.name,
            split=table.split,
            revision=_hub_commit(table),
            streaming=bool(table.limit) and not needs_end,
        )
        skipped = 0
        if needs_end:
            span = _span(table, len(dataset))
            dataset, skipped = dataset.select(span), span.start
        batches = dataset.iter(batch_size=min(table.limit or 2048, 2048))
        rows = (
            dict(zip(batch, cells, strict=True))
            for batch in batches
            for cells in zip(*batch.values(), strict=True)
        )
        for number, row in enumerate(rows, skipped + 1):
            yield f"{table.path} row {number}", with_column_keys(row)
