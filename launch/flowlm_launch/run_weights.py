"""The weights that a run has saved: finding them, and exporting them."""

from pathlib import Path
from typing import Any

from flowlm.digests import fingerprint, input_checksum
from flowlm.errors import FlowlmError
from flowlm.evaluation.runner import Weights
from flowlm.model_folder import WEIGHTS_FILE, export, network_weights, read_spec
from flowlm.run_folder import RunFolder
from flowlm.training.checkpoints import Checkpoint, saved_steps
from flowlm.training.optimizer import kind_of


def find_checkpoint(run: RunFolder, step: int | None) -> Checkpoint:
    """The checkpoint at `step`, or the newest."""
    steps = saved_steps(run.checkpoints)
    if not steps:
        raise FlowlmError(f"{run.path} has no checkpoint")
    if step is not None and step not in steps:
        raise FlowlmError(f"{run.path} has no checkpoint at step {step}; it has the steps {steps}")
    return Checkpoint(run.checkpoints / f"step-{step or steps[-1]}")


def _chosen(checkpoint: Checkpoint, ema: float | None) -> float:
    """By default, the first of the run's EMAs."""
    ema = next(iter(checkpoint.state["settings"]["optimizer.ema"]), 0.0) if ema is None else ema
    checkpoint.check_kind(kind_of(ema))
    return ema


def _source(run: RunFolder, checkpoint: Checkpoint, ema: float) -> dict[str, Any]:
    progress = checkpoint.state["progress"]
    return {
        "run": run.path.resolve().name,
        "checkpoint": checkpoint.folder.name,
        "step": progress["step"],
        "ema": ema,
        "device_hours": round(progress["device_seconds"] / 3600, 6),
    }


def export_checkpoint(
    run: RunFolder, folder: Path, step: int | None = None, ema: float | None = None
) -> None:
    checkpoint = find_checkpoint(run, step)
    ema = _chosen(checkpoint, ema)
    checkpoint.check()
    weights = checkpoint.whole(kind_of(ema))
    export(folder, run.model_assets, weights, _source(run, checkpoint, ema))


def export_final(run: RunFolder) -> None:
    """Write OUTPUT/model, unless it is already that of the newest checkpoint."""
    checkpoint = find_checkpoint(run, None)
    current = read_spec(run.model_assets)[0], _source(run, checkpoint, _chosen(checkpoint, None))
    if not (run.model / WEIGHTS_FILE).exists() or read_spec(run.model) != current:
        export_checkpoint(run, run.model)


def checkpoint_weights(run: RunFolder, step: int | None, ema: float | None) -> Weights:
    checkpoint = find_checkpoint(run, step)
    chosen = _chosen(checkpoint, ema)

    def load() -> dict[str, Any]:
        checkpoint.check()
        return network_weights(checkpoint.whole(kind_of(chosen)))

    return Weights(fingerprint([checkpoint.identity, chosen]), _source(run, checkpoint, chosen), load)


def folder_weights(folder: Path, cache_dir: Path, ema: float | None) -> Weights:
    source = read_spec(folder)[1]
    if ema is not None and ema != source.get("ema"):
        raise FlowlmError(f"{folder} holds the EMA {source.get('ema')}, and the evaluation asks for {ema}")
    return Weights(input_checksum(folder / WEIGHTS_FILE, cache_dir), source, lambda: None)


def final_weights(run: RunFolder, cache_dir: Path, ema: float | None) -> Weights:
    """The exported model where it serves, so that evaluation works after the checkpoints are deleted."""
    source = read_spec(run.model)[1]
    if ema in (None, source["ema"]):
        return folder_weights(run.model, cache_dir, ema)
    return checkpoint_weights(run, source["step"], ema)
