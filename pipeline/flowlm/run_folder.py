"""A run's output folder: where its files are, who may write it, and how far it has come."""

import fcntl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flowlm.errors import FlowlmError
from flowlm.storage import read_manifest, write_manifest, write_text

FORMAT, VERSION = "flowlm-run", 1


def _with_sections(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A section that is off is one key whose value is None, so one that is on needs that key too."""
    return {**{key.split(".")[0]: "on" for key in settings if "." in key}, **settings}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def model_assets(self) -> Path:
        """A model folder without weights, from which any checkpoint can be exported."""
        return self.path / "model-assets"

    @property
    def evaluations(self) -> Path:
        return self.path / "eval"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """For training. The kernel releases the lock when its holder dies, however that happens."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("a") as file:
            try:
                # A POSIX lock, since on some cluster file systems flock holds only within one node.
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise FlowlmError(
                    f"another job is training in {self.path}; wait, or choose another output"
                ) from None
            except OSError as error:
                raise FlowlmError(
                    f"cannot lock {file.name} ({error.strerror}); the output needs file locks"
                ) from error
            yield

    def status(self) -> dict[str, Any] | None:
        """What `write_status` wrote at the newest checkpoint; None before the first."""
        path = self.path / "run.json"
        return read_manifest(path, FORMAT, VERSION) if path.exists() else None

    def write_status(
        self, step: int, steps: int, steps_per_epoch: float, settings: Mapping[str, Any]
    ) -> None:
        status = {"step": step, "steps": steps, "steps_per_epoch": steps_per_epoch, "settings": settings}
        write_manifest(self.path / "run.json", FORMAT, VERSION, status)

    def pin(self, epoch_or_step: str, reason: str) -> None:
        """Ask that the checkpoint at `epoch-7.5` or `step-100` be saved and kept."""
        write_text(self.path / "keep" / epoch_or_step, reason + "\n")

    def pinned_steps(self, steps_per_epoch: float) -> set[int]:
        pins = (path.name.split("-", 1) for path in self.path.glob("keep/[es]*-*"))
        return {int(float(at) * (steps_per_epoch if unit == "epoch" else 1)) for unit, at in pins}

    def refuse_changes(self, saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        """Only keys on both sides are compared: some are unknown until the data is prepared."""
        saved, wanted = (_with_sections(settings) for settings in (saved, wanted))
        changes = [
            f"{key} ({saved[key]!r} -> {new!r})" for key, new in wanted.items() if saved.get(key, new) != new
        ]
        if changes:
            raise FlowlmError(
                f"{self.path} holds a run with other settings: {', '.join(changes)}; "
                "restore them to resume it, or choose another output"
            )
