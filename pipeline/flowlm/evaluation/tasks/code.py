"""Tasks whose responses are whole programs, tested in the sandbox."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

from flowlm.errors import FlowlmError
from flowlm.evaluation.sandbox import SandboxError, check_sandbox, run_programs, worker_count
from flowlm.evaluation.tasks.base import Problem, Task
from flowlm.evaluation.tasks.config import TaskConfig
from flowlm.evaluation.tasks.programs import sanitize, sanitize_with_alias
from flowlm.progress import progress


class CodeTask(Task):
    id_column = "task_id"
    rules = ("alias", "no-alias")
    libraries = ("evalplus",)
    runs_code = True

    def __init__(self, config: TaskConfig) -> None:
        super().__init__(config)
        # By problem id, with an `entry_point` and otherwise in the form that the sandbox takes.
        self._tests: dict[str, dict[str, Any]] = {}

    def check(self) -> None:
        self._require_evalplus()
        self._check_problems()
        check_sandbox(self.config.sandbox, ["evalplus.eval"])

    def load(self) -> None:
        self._require_evalplus()
        super().load()

    def _check_problems(self) -> None:
        super().check()

    def _require_evalplus(self) -> None:
        if find_spec("evalplus") is None:
            raise FlowlmError(f"the task '{self.name}' needs EvalPlus: pip install '.[code]' in a clone")

    def _verdicts(self, pairs: Sequence[tuple[Problem, str]]) -> list[tuple[bool, ...]]:
        responses = defaultdict(set)
        for problem, response in pairs:
            responses[problem.id].add(response)
        programs: dict[tuple[str, str], tuple[str, str]] = {}
        passed = {}
        pool = ThreadPoolExecutor(worker_count(self.config.sandbox))
        try:
            # One sandbox per problem, which finds the expected outputs once and runs equal programs once.
            runs = {}
            for problem_id, texts in responses.items():
                entry_point = self._tests[problem_id]["entry_point"]
                for text in texts:
                    programs[problem_id, text] = (
                        sanitize_with_alias(text, entry_point),
                        sanitize(text, entry_point),
                    )
                distinct = sorted({program for text in texts for program in programs[problem_id, text]})
                runs[problem_id] = pool.submit(self._run, problem_id, distinct)
            for problem_id, run in progress(runs.items(), label="score", unit="problem"):
                passed[problem_id] = run.result()
        finally:
            pool.shutdown(cancel_futures=True)
        return [
            tuple(passed[problem.id][program] for program in programs[problem.id, response])
            for problem, response in pairs
        ]

    def _run(self, problem_id: str, programs: list[str]) -> dict[str, bool]:
        try:
            verdicts = run_programs(self.config.sandbox, self._tests[problem_id], programs)
        except SandboxError as error:
            raise SandboxError(f"{self.name}, problem {problem_id}: {error}") from error
        return dict(zip(programs, verdicts, strict=True))
