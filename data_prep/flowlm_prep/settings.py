"""The recipe's `data:` section."""

from typing import Any

from pydantic import Field, TypeAdapter, ValidationInfo, field_validator

from flowlm.config import Section
from flowlm_prep.columns import Source


class Validation(Section):
    """Whole problem groups kept out of training."""

    fraction: float = Field(default=0.1, gt=0, lt=1)
    max_rows: int | None = Field(default=1024, gt=0)


class DataConfig(Section):
    train: Source | list[Source]
    tokenizer: str | None = None  # None: the encoder's
    tokenizer_revision: str | None = None
    canvas: int = Field(default=1024, ge=3)
    max_prompt_tokens: int | None = Field(default=None, gt=0)
    prompt_template: str = "Question: {prompt}\nAnswer:"
    response_template: str = " {response}"
    validation: Validation | None = None
    decontaminate: bool = True
    group_similar: bool = True  # near-duplicate questions share a group, as identical ones always do
    deduplicate: bool = False  # keep only the first row of each question
    max_dropped: float = Field(default=0.5, ge=0, le=1)  # a source that loses a larger share stops the run

    @field_validator("train", mode="before")
    @classmethod
    def _one_source_or_many(cls, value: Any) -> Any:
        # Left to the union, one mistake would be reported once for each of its members.
        if not isinstance(value, list):
            return Source.model_validate(value)
        if not value:
            raise ValueError("needs at least one source")
        return TypeAdapter(list[Source]).validate_python(value)

    @field_validator("prompt_template", "response_template")
    @classmethod
    def _has_its_placeholder(cls, template: str, info: ValidationInfo) -> str:
        placeholder = "{" + str(info.field_name).removesuffix("_template") + "}"
        if placeholder not in template:
            raise ValueError(f"must contain {placeholder}")
        return template

    @property
    def sources(self) -> list[Source]:
        return self.train if isinstance(self.train, list) else [self.train]
