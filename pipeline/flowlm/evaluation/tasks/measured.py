"""Tasks whose responses are neither right nor wrong, but measured."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from flowlm.errors import FlowlmError
from flowlm.evaluation.tasks.base import Problem, Task


@dataclass(frozen=True)
class Measurement:
    """Of one seed's responses. A figure is None where there is no text to take it from."""

    metrics: dict[str, float | None]
    by_sample: list[dict[str, Any]]


class MeasuredTask(Task):
    rules = ()

    @abstractmethod
    def measure(self, responses: Sequence[Sequence[str]]) -> list[Measurement]:
        """`responses` is [seeds, problems], in the order of `problems`."""

    def details(self) -> dict[str, Any]:
        """What scores.json says of the measuring, beside the task's options."""
        return {}

    def _verdicts(self, pairs: Sequence[tuple[Problem, str]]) -> NoReturn:
        raise FlowlmError(f"the task '{self.name}' has no right or wrong answers")
