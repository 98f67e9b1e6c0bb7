"""A source's settings, and which of its columns hold what."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from flowlm.data.table_files import column_key
from flowlm.data.text import TextSource
from flowlm.errors import FlowlmError, suggest

_USUAL_PAIRS = (
    ("prompt", "response"),
    ("prompt", "completion"),
    ("question", "answer"),
    ("question", "response"),
    ("question", "solution"),
    ("query", "response"),
    ("problem", "solution"),
    ("problem", "generated_solution"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("input", "output"),
)
_USUAL_CHATS = ("messages", "conversations")
_FORMATS_THAT_READ = {
    "messages": ("text", "numeric", "boxed", "python"),
    "answer": ("numeric", "boxed", "multiple_choice"),
    "choices": ("multiple_choice",),
}


class Source(TextSource):
    """A table of training rows. docs/data.md explains each key."""

    format: Literal["text", "numeric", "boxed", "python", "multiple_choice"] = "text"
    prompt: str | list[str] | None = None
    response: str | None = None
    messages: str | None = None
    answer: str | None = None
    choices: str | list[str] | None = None
    origin: str | None = None
    where: dict[str, str | int | bool | list[str | int]] = Field(default_factory=dict)
    at_least: dict[str, float] = Field(default_factory=dict)
    weight: float = Field(default=1.0, gt=0)

    @model_validator(mode="before")
    @classmethod
    def _from_text_source(cls, value: Any) -> Any:
        return value.model_dump(exclude_unset=True) if type(value) is TextSource else value

    @model_validator(mode="after")
    def _every_column_is_read(self) -> Self:
        if self.messages and (self.prompt or self.response):
            raise ValueError("name either `messages`, or `prompt` and `response`")
        for key, formats in _FORMATS_THAT_READ.items():
            if getattr(self, key) and self.format not in formats:
                raise ValueError(
                    f"`{key}` is not read by the format '{self.format}', only by: {', '.join(formats)}"
                )
        return self


@dataclass(frozen=True)
class Columns:
    prompt: list[str]
    response: str | None
    messages: str | None
    answer: str | None
    choices: list[str]
    origin: str | None
    needed: frozenset[str]


def require_columns(needed: Iterable[str], present: Collection[str], place: str) -> None:
    if missing := [column for column in needed if column not in present]:
        raise FlowlmError(f"{place} has no column '{min(missing)}'; {suggest(min(missing), present)}")


def _keys(names: str | list[str] | None) -> list[str]:
    return [column_key(name) for name in ([names] if isinstance(names, str) else names or [])]


def _key(name: str | None) -> str | None:
    return column_key(name) if name else None


def filtered_columns(source: Source) -> list[str]:
    return _keys([*source.where, *(path.split(".")[0] for path in source.at_least)])


def find_columns(source: Source, present: Collection[str], place: str) -> Columns:
    """The columns that the source names, and the usual ones for those that it leaves out."""
    prompt, choices = _keys(source.prompt), _keys(source.choices)
    response, messages, answer, origin = map(
        _key, (source.response, source.messages, source.answer, source.origin)
    )
    if source.format in ("boxed", "multiple_choice"):
        answer = answer or "answer"
    if source.format == "multiple_choice":
        prompt, choices = prompt or ["question"], choices or ["choices"]
        response = response or ("rationale" if "rationale" in present else None)
    elif not messages and not (prompt and response):
        require_columns(filter(None, [*prompt, response]), present, place)
        prompt, response, messages = _usual_columns(prompt, response, set(present) - {answer}, place)
    filtered = filtered_columns(source)
    needed = frozenset(filter(None, [*prompt, response, messages, answer, *choices, origin, *filtered]))
    require_columns(needed, present, place)
    return Columns(prompt, response, messages, answer, choices, origin, needed)


def _usual_columns(
    prompt: list[str], response: str | None, present: set[str], place: str
) -> tuple[list[str], str | None, str | None]:
    """The prompt's columns, the response's and the chat's, if only one reading fits."""
    pairs = {(tuple(prompt) or (asked,), response or answered) for asked, answered in _USUAL_PAIRS}
    pairs = {(asked, answered) for asked, answered in pairs if {*asked, answered} <= present}
    chats = [] if prompt or response else [chat for chat in _USUAL_CHATS if chat in present]
    readings = sorted(f"{'+'.join(asked)}/{answered}" for asked, answered in pairs) + chats
    if "choices" in present and not (prompt or response):
        raise FlowlmError(f"{place} has a column 'choices'; set `format: multiple_choice`, or name `prompt`")
    if len(readings) > 1:
        raise FlowlmError(
            f"{place} can be read as {' or '.join(readings)}; name `prompt` and `response`, or `messages`"
        )
    if not readings and present == {"text"}:
        raise FlowlmError(f"{place} is plain text, with no prompt and response; set data.packing={{}}")
    if not readings:
        raise FlowlmError(
            f"{place} has no usual pair of columns; name `prompt` and `response`, or `messages`, "
            f"among: {', '.join(sorted(present))[:200]}"
        )
    if chats:
        return [], None, chats[0]
    asked, answered = pairs.pop()
    return list(asked), answered, None
