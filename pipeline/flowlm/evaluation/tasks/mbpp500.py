"""MBPP's original test split, whose prompts show the asserts that they are tested on."""

import ast

from flowlm.data.table_files import Row
from flowlm.data.tables import Table
from flowlm.evaluation.tasks.base import Problem, RowError, cell
from flowlm.evaluation.tasks.code import CodeTask
from flowlm.evaluation.tasks.programs import parse_program

_TEST_IDS = range(11, 511)


def _entry_point(solution: str, asserts: list[str]) -> str:
    """The solution's function that the asserts call."""
    module, tests = parse_program(solution), parse_program("\n".join(asserts))
    if module is None or tests is None:
        raise RowError("the solution or a test is not Python")
    calls = (node.func for node in ast.walk(tests) if isinstance(node, ast.Call))
    called = {function.id for function in calls if isinstance(function, ast.Name)}
    names = called & {node.name for node in module.body if isinstance(node, ast.FunctionDef)}
    if len(names) != 1:
        raise RowError(f"the tests must call exactly one function of the solution, not {len(names)}")
    return names.pop()


def _wording(text: str, asserts: list[str]) -> str:
    return "\n".join([text, "", "Your code should pass these tests:", *asserts]) if asserts else text


class Mbpp500(CodeTask):
    source = Table(
        path="google-research-datasets/mbpp",
        name="full",
        split="test",
        revision="4bb6404fdc6cacfda99d4ac4205087b89d32030c",
    )
    question_column = "text"
    answer_column = "code"

    def _problem(self, problem_id: str, row: Row) -> Problem | None:
        if not problem_id.isdecimal():
            raise RowError(f"MBPP's ids are numbers, not '{problem_id}'")
        if int(problem_id) not in _TEST_IDS:
            return None
        text, solution = self._question(row), self._answer(row).replace("\r\n", "\n")
        asserts = cell(row, "test_list")
        if not (isinstance(asserts, list) and all(isinstance(line, str) for line in asserts)):
            raise RowError("'test_list' must be a list of asserts")
        self._tests[problem_id] = {
            "reference": solution,
            "entry_point": _entry_point(solution, asserts),
            "script": "\n".join([row.get("test_setup_code") or "", *asserts]),
        }
        question, *shorter = (_wording(text, asserts[:count]) for count in range(len(asserts), -1, -1))
        return Problem(problem_id, question, solution, solution, tuple(shorter))
