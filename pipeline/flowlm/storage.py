"""Files that are whole or absent, and manifests that carry a format version."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flowlm.errors import FlowlmError, first_line


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def share_like_its_folder(path: Path) -> None:
    """safetensors writes files that only their owner can read, whatever the umask."""
    path.chmod(path.parent.stat().st_mode & 0o666)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def remove_drafts(path: Path) -> None:
    """Delete what killed writers of `path` left. The caller must hold the lock that those writers take."""
    for draft in path.parent.glob(f".{path.name}.*.partial"):
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to; it becomes `path` only if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_of(path)
    try:
        yield draft
        flush_to_disk(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill; it replaces `path` only if the block ends without an error."""
    draft = _draft_of(path)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in draft.rglob("*"):
            flush_to_disk(file)
        if path.exists():
            remove_folder(path)
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Rename before deleting, so that a kill never leaves half a folder under the real name."""
    shutil.rmtree(path.rename(_draft_of(path)))


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_manifest(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format": kind, "version": version, **content}, indent=1) + "\n")


class NewerFormatError(FlowlmError):
    """The file is sound, but this release is too old for it; it must not be treated as damaged."""


def read_manifest(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read what `write_manifest` wrote. `version` is the newest that the caller understands."""
    try:
        manifest = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise FlowlmError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != kind or "version" not in manifest:
        raise FlowlmError(f"{path} is not a {kind} file")
    if manifest["version"] > version:
        raise NewerFormatError(
            f"{path} has {kind} version {manifest['version']}, and this release reads up to {version}; "
            "upgrade flowlm"
        )
    return manifest
