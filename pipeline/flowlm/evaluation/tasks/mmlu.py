"""MMLU: four choices, answered by a letter with or without a rationale."""

import re
from collections.abc import Sequence

from flowlm.data.multiple_choice import format_question
from flowlm.data.table_files import Row, column_key
from flowlm.data.tables import Table, is_on_hub, read_rows
from flowlm.errors import FlowlmError
from flowlm.evaluation.tasks.base import Problem, RowError, Task, cell, id_text

_LETTERS = ("A", "B", "C", "D")
_ORIGINAL_HEADER = ["question", "a", "b", "c", "d", "answer"]
_FINAL_ANSWER = re.compile(r"final answer:\s*([A-D])\b", re.IGNORECASE)
_FINAL_LINE = re.compile(r"Final answer: ([A-D])")


def _lone_letter(response: str) -> str | None:
    return response.strip() if response.strip() in _LETTERS else None


def _only_final_line(response: str) -> str | None:
    """The letter of a `Final answer: X` line that is both the last line and the only such line."""
    matches = [_FINAL_LINE.fullmatch(line.strip()) for line in response.strip().split("\n")]
    return matches[-1][1] if matches[-1] and not any(matches[:-1]) else None


class Mmlu(Task):
    source = Table(
        path="cais/mmlu", name="all", split="test", revision="c30699e8356da336a370243923dbaf21066bb9fe"
    )
    rules = ("permissive", "strict", "direct")

    def extract(self, response: str) -> str | None:
        letters = _FINAL_ANSWER.findall(response)
        return letters[-1].upper() if letters else _lone_letter(response)

    def _verdicts(self, pairs: Sequence[tuple[Problem, str]]) -> list[tuple[bool, ...]]:
        readers = (self.extract, _only_final_line, _lone_letter)
        return [tuple(read(response) == problem.answer for read in readers) for problem, response in pairs]

    def _table(self) -> Table:
        """MMLU's own CSV files have no header."""
        table = super()._table()
        if table.header or is_on_hub(table):
            return table
        try:
            if column_key(self.config.question_column or self.question_column) in next(read_rows(table), {}):
                return table
        except FlowlmError:
            pass  # Equal choices make a bad header. Any other fault shows again when the rows are read.
        return table.model_copy(update={"header": _ORIGINAL_HEADER})

    def _problem(self, problem_id: str, row: Row) -> Problem:
        choices = row["choices"] if "choices" in row else [cell(row, letter) for letter in _LETTERS]
        if not isinstance(choices, list) or len(choices) != len(_LETTERS):
            raise RowError("'choices' must be a list of four")
        answer = id_text(self._answer(row)).upper()
        answer = dict(zip("0123", _LETTERS, strict=True)).get(answer, answer)
        if answer not in _LETTERS:
            raise RowError(f"the answer must be A to D, or 0 to 3, not {answer!r:.40}")
        return Problem(problem_id, format_question(self._question(row), list(map(str, choices))), answer)
