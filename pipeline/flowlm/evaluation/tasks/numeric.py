"""Questions whose answer is one number: GSM8K, and a user's file under the same rules."""

import re
from collections.abc import Sequence
from decimal import Context, Decimal
from fractions import Fraction

from flowlm.data.table_files import Row
from flowlm.data.tables import Table
from flowlm.evaluation.tasks.base import Problem, RowError, Task
from flowlm.evaluation.tasks.markers import after_last_marker

_NUMBER = re.compile(r"[-+]?(?:\d[\d,]*(?:\.\d+)?|\.\d+)(?:/\d[\d,]*)?", re.ASCII)
# Stricter than a response: "2,5" may be a decimal comma, and must not be read as 25.
_GOLD = re.compile(r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:/\d+)?", re.ASCII)
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")  # GSM8K writes 2 * 3 = <<2*3=6>>6
_DIVISION = Context(prec=100)


def normalize_number(text: str) -> str | None:
    """One spelling per value: a decimal where that is exact, else a reduced fraction."""
    numerator, _, denominator = text.replace(",", "").partition("/")
    try:
        value = Fraction(numerator) / int(denominator or 1)
        decimal = _DIVISION.divide(Decimal(value.numerator), Decimal(value.denominator))
        return f"{decimal:f}" if decimal == value else str(value)
    except (ZeroDivisionError, ValueError):  # 1/0, or more digits than Python converts
        return None


def _strict_answer(response: str) -> str | None:
    _, marker, tail = response.rpartition("####")
    match = _NUMBER.match(tail, 1) if marker and tail.startswith(" ") else None
    return match[0].replace(",", "") if match else None


class Numeric(Task):
    rules = ("permissive", "strict")

    def extract(self, response: str) -> str | None:
        tail = after_last_marker(response)
        numbers = _NUMBER.findall(response)[-1:] if tail is None else _NUMBER.findall(tail)
        return normalize_number(numbers[0]) if numbers else None

    def _verdicts(self, pairs: Sequence[tuple[Problem, str]]) -> list[tuple[bool, bool]]:
        return [
            (
                self.extract(response) == normalize_number(problem.answer),
                _strict_answer(response) == problem.answer,
            )
            for problem, response in pairs
        ]

    def _problem(self, problem_id: str, row: Row) -> Problem:
        gold = self._answer(row).rpartition("####")[2].strip().replace("\N{MINUS SIGN}", "-")
        # Data frames write 18.0 and 1e-05, and the strict rule compares spellings.
        gold = gold.removesuffix(".0")
        if re.fullmatch(r"-?\d(\.\d+)?[eE][-+]?\d{1,2}", gold):
            gold = f"{Decimal(gold):f}"
        if not _GOLD.fullmatch(gold) or normalize_number(gold) is None:
            raise RowError(
                f"the answer {gold[-40:]!r} is not a number such as 1234.5 or 3/4, "
                "and does not end in '#### NUMBER'"
            )
        worked = _CALCULATOR_NOTE.sub("", self._answer(row))
        return Problem(problem_id, self._question(row), gold.replace(",", ""), worked_answer=worked)


class Gsm8k(Numeric):
    source = Table(
        path="openai/gsm8k", name="main", split="test", revision="740312add88f781978c0658806c59bc2815b9866"
    )
