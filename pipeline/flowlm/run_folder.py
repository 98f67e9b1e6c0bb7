"""A run's output folder: where its files are, who may write it, and how far it has come."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from flowlm.errors import FlowlmError
from flowlm.storage import read_manifest, write_manifest, write_text

FORMAT, VERSION = "flowlm-run", 1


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

    def lock(self) -> FileLock:
        """Taken for training. The kernel releases it when its holder dies, however that happens."""
        lock = FileLock(self.path / ".lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise FlowlmError(
                f"another job is training in {self.path}; wait, or choose another output"
            ) from None
        return lock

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
        changes = [
            f"{key} ({saved[key]!r} -> {value!r})"
            for key, value in wanted.items()
            if saved.get(key, value) != value
        ]
        if changes:
            raise FlowlmError(
                f"{self.path} holds a run with other settings: {', '.join(changes)}; "
                "restore them to resume it, or choose another output"
            )
