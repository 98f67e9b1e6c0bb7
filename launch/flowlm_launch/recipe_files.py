"""YAML files that extend one another, and `a.b=value` overrides."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_origin

import yaml

from flowlm.config import Section, types_at
from flowlm.errors import FlowlmError, suggest

_MAX_BYTES = 1 << 20
# Setting the first of these drops an inherited second, which would otherwise overrule or contradict it.
_OUTDATES = {
    "epochs": "steps",
    "warmup_epochs": "warmup_steps",
    "tokenizer": "tokenizer_revision",
    "model": "revision",
}


def shipped(folder: str) -> Path:
    """`configs` or `slurm`: inside the package when installed, at the top of a checkout otherwise."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parents[1] / folder


class _StrictLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key '{key.value}' appears twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    pass


# PyYAML reads 2e-3 as text.
for _kind in (_StrictLoader, _Dumper):
    _kind.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )


def to_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False)


def _parse(text: str | bytes, place: str) -> Any:
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise FlowlmError(f"{place}{line}: {error.problem}") from error
    except yaml.YAMLError as error:
        raise FlowlmError(f"{place}: {' '.join(str(error).split())}") from error


def find_config(name: str, kind: str, beside: Path = Path()) -> Path:
    """A path, or the name of a shipped file: `smoke` in configs/KIND, or `model/elf-b` in configs."""
    configs = shipped("configs")
    for path in (beside / Path(name).expanduser(), configs / kind / f"{name}.yaml", configs / f"{name}.yaml"):
        if path.is_file():
            return path.resolve()
    if name.endswith((".yaml", ".yml")):
        raise FlowlmError(f"no such file: {beside / name}")
    folder = configs if "/" in name else configs / kind
    names = [str(path.relative_to(folder).with_suffix("")) for path in folder.rglob("*.yaml")]
    raise FlowlmError(f"'{name}' is neither a file nor one of the shipped {kind}; {suggest(name, names)}")


def _merge(base: Any, change: Any) -> Any:
    # A table with a new path is another table: it must not inherit a limit, filter or revision.
    if not (isinstance(base, dict) and isinstance(change, dict)) or isinstance(change.get("path"), str):
        return change
    outdated = {_OUTDATES.get(key) for key, value in change.items() if value is not None}
    base = {key: value for key, value in base.items() if key not in outdated}
    return {**base, **{key: _merge(base.get(key), value) for key, value in change.items()}}


def read_config(path: Path, kind: str, extended_by: Sequence[Path] = ()) -> dict[str, Any]:
    """The file's mapping, laid over those that it extends, in their order."""
    if path in extended_by:
        raise FlowlmError(f"{path} extends itself, through {extended_by[-1]}")
    if path.stat().st_size > _MAX_BYTES:
        raise FlowlmError(f"{path} is over 1 MiB, too large for a file of settings")
    values = _parse(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise FlowlmError(f"{path} must hold a mapping of keys to values")
    parents = values.pop("extends", [])
    merged: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        merged = _merge(
            merged, read_config(find_config(str(parent), kind, path.parent), kind, [*extended_by, path])
        )
    return _merge(merged, values)


def _value_of(text: str, kinds: list[Any], key: str) -> Any:
    """Where a key takes text, such as a path or a template, the text is never read as YAML."""
    if text == "null" and type(None) in kinds:
        return None
    takes_collection = any(get_origin(kind) in (list, dict) for kind in kinds)
    if str in kinds and not (takes_collection and text.startswith(("[", "{"))):
        return text
    is_table = any("path" in getattr(kind, "model_fields", ()) for kind in kinds)
    return text if is_table and not text.startswith(("[", "{")) else _parse(text, key)


def apply_overrides(values: dict[str, Any], overrides: Sequence[str], section: type[Section]) -> None:
    """Each sets one key. Numbers in a key index lists, as in `data.train.0.limit=100`."""
    keys = {override.partition("=")[0] for override in overrides}
    for override in overrides:
        _apply(values, override, section, keys)


def _apply(values: dict[str, Any], override: str, section: type[Section], overridden: set[str]) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise FlowlmError(f"'{override}' is not an override; write key=value, such as train.steps=100")
    parts = key.split(".")
    holder: Any = values
    for depth, part in enumerate(parts, start=1):
        slot: Any = part
        if isinstance(holder, list):
            if not part.isdigit() or int(part) >= len(holder):
                raise FlowlmError(
                    f"{key}: {'.'.join(parts[: depth - 1])} is a list of {len(holder)}; index it from 0"
                )
            slot = int(part)
        if depth == len(parts):
            holder[slot] = _value_of(text, types_at(section, parts), key)
            outdated = _OUTDATES.get(part) if holder[slot] is not None else None
            if outdated and ".".join([*parts[:-1], outdated]) not in overridden:
                holder.pop(outdated, None)
            return
        inner = holder[slot] if isinstance(holder, list) else holder.get(slot)
        if isinstance(inner, str) and types_at(section, [*parts[:depth], "path"]):
            inner = {"path": inner}
        # A copy, since YAML aliases share one object.
        holder[slot] = inner.copy() if isinstance(inner, dict | list) else {}
        holder = holder[slot]
