"""MATH-500, judged by math-verify. Its time limits use SIGALRM, so this runs in the main thread only."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from flowlm.data.table_files import Row
from flowlm.data.tables import Table
from flowlm.evaluation.tasks.base import Problem, Task
from flowlm.progress import progress

# It would print every response that runs into a time limit.
logging.getLogger("math_verify").setLevel(logging.ERROR)


@lru_cache(maxsize=2**16)
def _parse(text: str, latex_only: bool = False) -> list[Any]:
    """A SymPy object and the text that it came from; less if parsing fails."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse

    latex = LatexExtractionConfig(boxed_match_priority=0)
    return parse(text.replace("\n", " "), [latex] if latex_only else [latex, ExprExtractionConfig()])


def _spelling(value: Any) -> str:
    from sympy import Float, Rational

    if isinstance(value, str):
        return value
    return str(value.xreplace({number: Rational(str(number)) for number in value.atoms(Float)}))


class Math500(Task):
    source = Table(
        path="HuggingFaceH4/MATH-500", split="test", revision="6e4ed1a2a79af7d8630a6b768ec859cb5af4d3be"
    )
    id_column = "unique_id"
    question_column = "problem"
    rules = ("math-verify",)
    libraries = ("math-verify", "sympy")

    def _problem(self, problem_id: str, row: Row) -> Problem:
        answer = self._answer(row)
        worked = str(row.get("solution") or f"$\\boxed{{{answer}}}$")
        return Problem(problem_id, self._question(row), answer, worked_answer=worked)

    def extract(self, response: str) -> str | None:
        from math_verify.errors import TimeoutException
        from math_verify.utils import timeout

        for value in _parse(response):
            try:
                return timeout(5)(_spelling)(value)
            except (Exception, TimeoutException):  # Printing evaluates, and 9^9^9 is a possible answer.
                continue
        return None

    def _verdicts(self, pairs: Sequence[tuple[Problem, str]]) -> list[tuple[bool]]:
        from math_verify import verify

        return [
            (verify(_parse(f"${problem.answer}$", latex_only=True), _parse(response)),)
            for problem, response in progress(pairs, label="score", unit="sample")
        ]
