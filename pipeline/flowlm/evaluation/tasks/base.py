"""What every task has: problems read from a table, and rules that judge responses."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

from flowlm.config import flatten
from flowlm.data.table_files import Located, Row, column_key, with_nested_columns
from flowlm.data.tables import Table, check_table, is_on_hub, read_located_rows, table_identity
from flowlm.digests import fingerprint
from flowlm.errors import FlowlmError, suggest
from flowlm.evaluation.tasks.config import TaskConfig

_QUESTION_OPTIONS = ("id_column", "question_column", "answer_column")
_PLAIN_TEXT_OPTIONS = ("scorer", "scorer_revision", "real_tokenizer", "data.text", "data.detokenizer")


@dataclass(frozen=True)
class Problem:
    id: str
    question: str
    answer: str
    solution: str | None = None
    # Ever shorter wordings, for when the question does not fit the prompt.
    shorter_questions: tuple[str, ...] = ()
    # A right response with its reasoning, where the table has more than `answer`.
    worked_answer: str | None = None


class RowError(Exception):
    """A row that makes no problem. `Task.load` adds the file and line."""


def cell(row: Row, column: str) -> Any:
    """The value in a column that must be there and filled."""
    key = column_key(column)
    if key not in row:
        raise RowError(f"no column '{column}'; {suggest(key, row)}")
    if row[key] is None or (isinstance(row[key], str) and not row[key].strip()):
        raise RowError(f"'{column}' is empty")
    return row[key]


def text_cell(row: Row, column: str) -> str:
    value = cell(row, column)
    if isinstance(value, list | dict):
        raise RowError(f"'{column}' must be one text or number, not a {type(value).__name__}")
    return str(value).strip()


def id_text(value: object) -> str:
    """Data frames and spreadsheets write the id 3 as 3.0."""
    return re.sub(r"^(\d+)\.0$", r"\1", str(value).strip())


class Task(ABC):
    source: ClassVar[Table | None] = None
    id_column: ClassVar[str] = "id"
    question_column: ClassVar[str] = "question"
    answer_column: ClassVar[str] = "answer"
    rules: ClassVar[tuple[str, ...]]
    libraries: ClassVar[tuple[str, ...]] = ()
    runs_code: ClassVar[bool] = False
    reads_plain_text: ClassVar[bool] = False

    def __init__(self, config: TaskConfig) -> None:
        """Reads nothing; `load` fills `problems`."""
        self.config = config
        self.name = config.task
        self.rule = config.rule or next(iter(self.rules), "")
        self.problems: list[Problem] = []
        given = flatten(config.model_dump(exclude_none=True))
        for option in _QUESTION_OPTIONS if self.reads_plain_text else _PLAIN_TEXT_OPTIONS:
            if option in given:
                raise FlowlmError(f"the task '{self.name}' does not read `{option}`")
        if config.rule and not self.rules:
            raise FlowlmError(f"{self.name} has no rules: its responses are neither right nor wrong")
        if self.rules and self.rule not in self.rules:
            raise FlowlmError(f"{self.name} has no rule '{self.rule}'; {suggest(self.rule, self.rules)}")

    def check(self) -> None:
        """Everything that can be checked quickly and without a network."""
        table = self._table()
        if is_on_hub(table):
            check_table(table)
        else:
            self.load()

    def identity(self, cache_dir: Path) -> str:
        config = self.config
        table = config.data or self.source
        columns = [config.id_column, config.question_column, config.answer_column]
        return fingerprint([self.name, table and table_identity(table, cache_dir), config.limit, columns])

    def record(self) -> dict[str, Any]:
        """The options and library versions that a score depends on."""
        options = set(TaskConfig.model_fields) - (set() if self.runs_code else {"sandbox"})
        return {
            **self.config.model_dump(mode="json", include=options, exclude_none=True),
            **{library: version(library) for library in self.libraries},
        }

    def load(self) -> None:
        problems: dict[str, Problem] = {}
        for index, (place, row) in enumerate(self._rows()):
            try:
                problem = self._problem(self._id(row, index), with_nested_columns(row))
                if problem is None:
                    continue
                if problem.id in problems:
                    raise RowError(f"the id '{problem.id}' is used twice")
            except RowError as error:
                raise FlowlmError(f"{place}: {error}") from error
            problems[problem.id] = problem
            if len(problems) == self.config.limit:
                break
        if not problems:
            raise FlowlmError(f"{self._table().path} has no {self.name} problems")
        self.problems = list(problems.values())

    def download(self) -> None:
        """Fetch all that scoring needs, for nodes without a network."""
        self.load()

    def extract(self, response: str) -> str | None:
        """The response's answer, in a form in which equal answers are equal strings."""
        return None

    def judge(self, pairs: Sequence[tuple[Problem, str]]) -> dict[str, list[bool]]:
        """Whether each response is right, under each rule. The headline rule comes first."""
        verdicts = self._verdicts(pairs)
        columns = {rule: [row[index] for row in verdicts] for index, rule in enumerate(self.rules)}
        return {self.rule: columns[self.rule], **columns}

    @abstractmethod
    def _verdicts(self, pairs: Sequence[tuple[Problem, str]]) -> Sequence[tuple[bool, ...]]:
        """For each pair, its verdicts in the order of `rules`."""

    def _table(self) -> Table:
        table = self.config.data or self.source
        if table is None:
            raise FlowlmError(f"the task '{self.name}' needs data: a file of questions and answers")
        return table

    def _rows(self) -> Iterator[Located]:
        return read_located_rows(self._table())

    def _id(self, row: Row, index: int) -> str:
        if self.config.id_column is None and self.id_column not in row:
            return str(index)
        return id_text(text_cell(row, self.config.id_column or self.id_column))

    def _question(self, row: Row) -> str:
        return text_cell(row, self.config.question_column or self.question_column)

    def _answer(self, row: Row) -> str:
        return text_cell(row, self.config.answer_column or self.answer_column)

    def _problem(self, problem_id: str, row: Row) -> Problem | None:
        """None for a row that is not part of the benchmark."""
        return Problem(problem_id, self._question(row), self._answer(row))
