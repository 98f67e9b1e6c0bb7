"""Which problems to score, and how."""

from typing import Any

from pydantic import Field, field_validator

from flowlm.config import Section
from flowlm.data.tables import Table
from flowlm.data.text import TextSource
from flowlm.evaluation.sandbox import SandboxConfig


class TaskConfig(Section):
    task: str
    # None stands for the benchmark's published source.
    data: TextSource | None = None
    limit: int | None = Field(default=None, gt=0)
    # None stands for the task's usual column.
    id_column: str | None = None
    question_column: str | None = None
    answer_column: str | None = None
    # The rule behind the headline pass@1; None stands for the task's first.
    rule: str | None = None
    sandbox: SandboxConfig = SandboxConfig()
    # gen-ppl: the model that scores the samples; None stands for GPT-2 Large.
    scorer: str | None = None
    scorer_revision: str | None = None
    # gen-ppl: real text is encoded and decoded with this first, so that it loses what the samples lack.
    real_tokenizer: str | None = None

    @field_validator("data", mode="before")
    @classmethod
    def _default_to_test_split(cls, table: Any) -> Any:
        """Elsewhere a table means its training split, which nobody wants scored by accident."""
        if isinstance(table, Table):
            table = table.model_dump(exclude_unset=True)
        if isinstance(table, str):
            table = {"path": table}
        return {"split": "test", **table} if isinstance(table, dict) else table
