"""The base of every recipe section, and errors that name the key at fault."""

import types
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError

from flowlm.errors import FlowlmError, suggest


class Section(BaseModel):
    """Immutable settings that refuse unknown keys and never convert between types."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


S = TypeVar("S", bound=Section)


def _alternatives(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, types.UnionType):
        for member in get_args(annotation):
            yield from _alternatives(member)
    else:
        yield annotation


def _fields(kind: Any) -> dict[str, Any]:
    is_section = isinstance(kind, type) and issubclass(kind, BaseModel)
    return {name: field.annotation for name, field in kind.model_fields.items()} if is_section else {}


def types_at(section: type[Section], key: Sequence[str | int]) -> list[Any]:
    """The types that a nested key may have; none if there is no such key."""
    kinds: list[Any] = [section]
    for part in key:
        inner = [
            get_args(kind)[-1] if get_origin(kind) in (list, dict) else _fields(kind)[str(part)]
            for kind in kinds
            if get_origin(kind) is dict
            or (get_origin(kind) is list and str(part).isdigit())
            or part in _fields(kind)
        ]
        kinds = [kind for annotation in inner for kind in _alternatives(annotation)]
    return kinds


def build(section: type[S], values: Any, within: str = "") -> S:
    """Validate `values`, or raise one line about the first fault. `within` is the section's own key."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        # An unknown key explains a missing one, so it goes first.
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    location = fault["loc"]
    key = ".".join(filter(None, (within, *map(str, location))))
    if fault["type"] == "extra_forbidden":
        known = [name for kind in types_at(section, location[:-1]) for name in _fields(kind)]
        raise FlowlmError(f"unknown key '{key}'; {suggest(str(location[-1]), known)}")
    if fault["type"] == "missing":
        raise FlowlmError(f"the key '{key}' is required")
    reason = fault["msg"].removeprefix("Value error, ")
    if fault["type"] != "value_error":
        reason = f"{reason.replace('Input should', 'should')}, not {fault['input']!r}"
    raise FlowlmError(f"{key}: {reason}" if key else reason)


def flatten(values: Any, prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted keys."""
    if not isinstance(values, dict):
        return {prefix: values}
    return {
        key: value
        for name, inner in values.items()
        for key, value in flatten(inner, f"{prefix}.{name}" if prefix else name).items()
    }
