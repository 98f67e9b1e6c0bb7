"""HumanEval, HumanEval+ and MBPP-378, as EvalPlus publishes them."""

import contextlib
import hashlib
import sys
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from flowlm.data.table_files import Row
from flowlm.data.tables import Table
from flowlm.digests import fingerprint
from flowlm.errors import FlowlmError, first_line
from flowlm.evaluation.tasks.base import Problem, RowError, cell, text_cell
from flowlm.evaluation.tasks.code import CodeTask
from flowlm.storage import atomic_file


class Release(NamedTuple):
    name: str
    version: str
    md5: str


def fetch(release: Release) -> Path:
    """The release's file in EvalPlus's own cache, downloaded from GitHub if it is not there."""
    from evalplus.data.utils import get_dataset_metadata, make_cache

    url, location = get_dataset_metadata(release.name, release.version, mini=False)
    path = Path(location)
    if not path.exists():
        try:
            with atomic_file(path) as draft, contextlib.redirect_stdout(sys.stderr):
                make_cache(url, str(draft))
        except (OSError, EOFError) as error:
            raise FlowlmError(
                f"cannot download {url} ({first_line(error)}); load the task once on a machine "
                "with a network, or give a copy of that file as the data"
            ) from error
    if hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest() != release.md5:
        raise FlowlmError(f"{path} is not {release.name} {release.version}; delete it to download it again")
    return path


class EvalPlusTask(CodeTask):
    question_column = "prompt"
    answer_column = "canonical_solution"
    release: ClassVar[Release]
    dataset: ClassVar[str]
    input_columns: ClassVar[tuple[str, ...]] = ("base_input",)

    def identity(self, cache_dir: Path) -> str:
        return fingerprint([super().identity(cache_dir), self.release])

    def _check_problems(self) -> None:
        if self.config.data is not None:
            super()._check_problems()

    def _table(self) -> Table:
        return self.config.data or Table(path=str(fetch(self.release)))

    def _problem(self, problem_id: str, row: Row) -> Problem:
        # Not stripped: the solution continues the prompt.
        prompt = str(cell(row, self.config.question_column or self.question_column))
        solution = prompt + str(cell(row, self.config.answer_column or self.answer_column))
        entry_point = text_cell(row, "entry_point")
        tests = self._tests_of(problem_id, entry_point, row)
        self._tests[problem_id] = {"reference": solution, "entry_point": entry_point, **tests}
        return Problem(problem_id, prompt.strip(), solution.strip(), solution)

    def _tests_of(self, problem_id: str, entry_point: str, row: Row) -> dict[str, Any]:
        suites = [cell(row, column) for column in self.input_columns]
        if not all(isinstance(suite, list) and suite for suite in suites):
            raise RowError(f"{' and '.join(self.input_columns)} must list the arguments of each test")
        try:
            atol = float(cell(row, "atol"))
        except (TypeError, ValueError) as error:
            raise RowError("'atol' must be a number") from error
        return {"dataset": self.dataset, "suites": suites, "atol": atol}


class HumanEvalPlus(EvalPlusTask):
    release = Release("HumanEvalPlus", "v0.1.10", "fe585eb4df8c88d844eeb463ea4d0302")
    dataset = "humaneval"
    input_columns = ("base_input", "plus_input")


class HumanEval(EvalPlusTask):
    release = HumanEvalPlus.release
    dataset = "humaneval"

    def _tests_of(self, problem_id: str, entry_point: str, row: Row) -> dict[str, Any]:
        if "base_input" in row:
            return super()._tests_of(problem_id, entry_point, row)
        # OpenAI's own file. Its tests call helpers from the prompt, which the sanitizer may have dropped.
        prompt = cell(row, self.config.question_column or self.question_column)
        script = f"{prompt}\n{entry_point} = candidate\n{cell(row, 'test')}\ncheck(candidate)"
        return {"script": f"exec({script!r}, {{'candidate': {entry_point}}})"}


class Mbpp378(EvalPlusTask):
    release = Release("MbppPlus", "v0.2.0", "ee43ecabebf20deef4bb776a405ac5b1")
    dataset = "mbpp"

    def _tests_of(self, problem_id: str, entry_point: str, row: Row) -> dict[str, Any]:
        from evalplus.data.mbpp import mbpp_deserialize_inputs

        tests = super()._tests_of(problem_id, entry_point, row)
        try:
            # JSON has no tuples, sets or complex numbers. EvalPlus knows by id where they were.
            return {
                **tests,
                "suites": [mbpp_deserialize_inputs(problem_id, suite) for suite in tests["suites"]],
            }
        except (TypeError, ValueError, LookupError) as error:
            raise RowError(f"not MBPP+'s problem '{problem_id}': {first_line(error)}") from error
