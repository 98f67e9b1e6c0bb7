"""A user's questions whose answer is a short text."""

import unicodedata
from collections.abc import Sequence

from flowlm.data.table_files import Row
from flowlm.evaluation.tasks.base import Problem, RowError, Task
from flowlm.evaluation.tasks.markers import after_last_marker


class Exact(Task):
    rules = ("normalized", "verbatim")

    def extract(self, response: str) -> str | None:
        tail = after_last_marker(response)
        text = response if tail is None else tail.lstrip(": \t\r\n").partition("\n")[0]
        # Inner punctuation stays: it is all that tells -1 from 1, or C++ from C.
        return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(". ") or None

    def _verdicts(self, pairs: Sequence[tuple[Problem, str]]) -> list[tuple[bool, bool]]:
        return [
            (self.extract(response) == self.extract(problem.answer), response.strip() == problem.answer)
            for problem, response in pairs
        ]

    def _problem(self, problem_id: str, row: Row) -> Problem:
        answer = self._answer(row)
        if self.extract(answer) is None:
            raise RowError(f"nothing is left of the answer {answer[-40:]!r} after normalising")
        return Problem(problem_id, self._question(row), answer)
