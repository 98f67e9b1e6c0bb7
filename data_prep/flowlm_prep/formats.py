"""The shapes of response that the tasks are trained on, and the rows that each refuses."""

import re
import string

from flowlm.data.multiple_choice import format_question
from flowlm.data.table_files import Row
from flowlm.evaluation.tasks.programs import parse_program
from flowlm_prep.chats import chat_example
from flowlm_prep.columns import Columns
from flowlm_prep.examples import BadCell, Dropped, Example, as_text, cell_text, unpacked

_NUMBER = re.compile(r"([+-]?)(?:(\d+|\d{1,3}(?:,\d{3})+)(\.\d+|/0*[1-9]\d*)?|(\.\d+))", re.ASCII)
_ANSWER_MARKER = "The answer is:"
_LATEX_TOKEN = re.compile(r"\\(begin|end)\{(?:[pbv]?matrix|array|cases)\}|\\.|[{}$%#&]|\\$", re.DOTALL)
_PYTHON_FENCE = re.compile(r"```(?:python3?|py)[ \t]*\n(.*?)\n?```", re.DOTALL | re.IGNORECASE)
_FINAL_LETTER = re.compile(r"final answer:\s*\(?([a-z])\)?\.?\Z", re.IGNORECASE)


def make_example(row: Row, columns: Columns, format_name: str) -> Example:
    """Raises `Dropped` for a row that is unfit."""
    if columns.messages:
        example = chat_example(row, columns.messages)
    else:
        parts = tuple(filter(None, [cell_text(row, column) for column in columns.prompt]))
        response = cell_text(row, columns.response) if columns.response else ""
        example = Example("\n\n".join(parts), response, parts if len(parts) > 1 else ())
    if not example.prompt:
        raise Dropped("empty prompt")
    if columns.origin:
        example.origin = cell_text(row, columns.origin)
    answer = cell_text(row, columns.answer) if columns.answer else None
    match format_name:
        case "numeric":
            example.response = numeric_response(example.response, answer)
        case "boxed":
            example.response = boxed_response(example.response, answer or "")
            example.agreed_answer = answer
        case "python":
            example.response = python_response(example.response)
        case "multiple_choice":
            choices = _choices(row, columns.choices)
            example.prompt = format_question(example.prompt, choices)
            example.response = _choice_response(example.response, answer or "", len(choices))
    if not example.response:
        raise Dropped("empty response")
    return example


def numeric_response(solution: str, answer: str | None) -> str:
    """The rationale, then `#### number`. Without `answer`, the solution's own ending gives it."""
    if answer is None and _ANSWER_MARKER in solution:
        solution, _, answer = solution.rpartition(_ANSWER_MARKER)
    rationale = solution.strip()
    body, _, last_line = rationale.rpartition("\n")
    if last_line.lstrip().startswith("####"):
        rationale = body.rstrip()
        answer = last_line.lstrip().removeprefix("####") if answer is None else answer
    if answer is None:
        raise Dropped("no final answer")
    if "####" in rationale:
        raise Dropped("#### inside the rationale")
    number = _NUMBER.fullmatch(answer.strip())
    if not number:
        raise Dropped("answer is not a number")
    sign, whole, rest, bare_decimal = number.groups("")
    return f"{rationale}\n#### {sign}{whole.replace(',', '') or '0'}{rest or bare_decimal}".lstrip()


def _fits_in_a_box(answer: str) -> bool:
    braces = tables = 0
    for token in _LATEX_TOKEN.finditer(answer):
        braces += (token[0] == "{") - (token[0] == "}")
        tables += (token[1] == "begin") - (token[1] == "end")
        if braces < 0 or token[0] in ("$", "%", "#", "\\") or (token[0] == "&" and tables <= 0):
            return False
    return braces == 0


def boxed_response(solution: str, answer: str) -> str:
    if not answer:
        raise Dropped("no final answer")
    if not _fits_in_a_box(answer):
        raise Dropped("answer is not valid LaTeX")
    return f"{solution}\nFinal answer: $\\boxed{{{answer}}}$".lstrip()


def python_response(text: str) -> str:
    fenced = _PYTHON_FENCE.fullmatch(text)
    code = fenced[1].strip() if fenced else text
    if parse_program(code) is None:
        raise Dropped("not valid Python")
    return code


def _choices(row: Row, columns: list[str]) -> list[str]:
    cells = [row[column] for column in columns] if len(columns) > 1 else unpacked(row[columns[0]])
    if not isinstance(cells, list) or not 2 <= len(cells) <= len(string.ascii_uppercase):
        raise BadCell(f"column '{columns[0]}' must hold a list of 2 to 26 choices")
    return [as_text(cell, columns[0]) for cell in cells]


def _choice_response(rationale: str, answer: str, choice_count: int) -> str:
    if not answer:
        raise Dropped("no final answer")
    letters = list(string.ascii_uppercase[:choice_count])
    letter = {str(index): letter for index, letter in enumerate(letters)}.get(answer, answer.upper())
    if letter not in letters:
        raise BadCell(f"the answer '{answer[:40]}' is none of A-{letters[-1]} or 0-{choice_count - 1}")
    if ending := _FINAL_LETTER.search(rationale):
        if ending[1].upper() != letter:
            raise Dropped("rationale reaches another answer")
        rationale = rationale[: ending.start()].rstrip()
    if "final answer:" in rationale.lower():
        raise Dropped("final answer inside the rationale")
    return f"{rationale}\nFinal answer: {letter}".lstrip()
