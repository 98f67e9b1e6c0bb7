"""The recipe's `data:` section."""

from typing import Any, Self

from pydantic import Field, TypeAdapter, ValidationInfo, field_validator, model_validator

from flowlm.config import Section
from flowlm_prep.columns import Source

_PAIR_KEYS = ("format", "prompt", "response", "messages", "answer", "choices", "origin")
_TEXT_KEYS = ("text", "detokenizer")


class Packing(Section):
    """Plain text, joined and cut into full rows."""

    frame: bool = True  # each row starts and ends with the end-of-text token
    separate: bool = True  # that token also follows each document


class Validation(Section):
    """Whole problem groups or documents kept out of training, or packed text from a source of its own."""

    source: Source | None = None
    fraction: float = Field(default=0.1, gt=0, lt=1)
    max_rows: int | None = Field(default=1024, gt=0)

    @model_validator(mode="before")
    @classmethod
    def _from_bare_path(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value


class DataConfig(Section):
    train: Source | list[Source]
    tokenizer: str | None = None  # None: the encoder's
    tokenizer_revision: str | None = None
    canvas: int = Field(default=1024, ge=3)
    packing: Packing | None = None  # None: each row is a prompt and its response
    max_prompt_tokens: int | None = Field(default=None, gt=0)
    cut_prompts: bool = False  # a longer prompt loses its end, and its row is kept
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

    @model_validator(mode="after")
    def _every_key_is_read(self) -> Self:
        for source in self.all_sources:
            for key in _PAIR_KEYS if self.packing else _TEXT_KEYS:
                if getattr(source, key) != Source.model_fields[key].default:
                    when = "not read with" if self.packing else "read only with"
                    raise ValueError(f"`{key}` of {source.path} is {when} data.packing")
        if self.validation and self.validation.source and not self.packing:
            raise ValueError("validation.source is read only with data.packing; use validation.fraction")
        if self.packing and self.deduplicate:
            raise ValueError("deduplicate compares prompts, and packed text has none")
        if self.cut_prompts and not self.max_prompt_tokens:
            raise ValueError("cut_prompts needs max_prompt_tokens")
        return self

    @property
    def sources(self) -> list[Source]:
        return self.train if isinstance(self.train, list) else [self.train]

    @property
    def is_decontaminated(self) -> bool:
        return self.decontaminate and self.packing is None

    @property
    def all_sources(self) -> list[Source]:
        """Those of training, then validation's own."""
        own = self.validation and self.validation.source
        return [*self.sources, own] if own else self.sources
