"""What a run is asked to do, how far it has come, and where it may resume."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from flowlm.devices import Precision
from flowlm.errors import FlowlmError
from flowlm.methods.interface import Method
from flowlm.run_folder import RunFolder
from flowlm.training.checkpoints import (
    Checkpoint,
    newest_sound,
    remove_unfinished,
    set_aside,
)
from flowlm.training.optimizer import OptimizerConfig
from flowlm.training.ranks import Ranks
from flowlm.training.settings import TrainConfig
from flowlm.training.stepper import Split

# Given a step and a way to get whole weights of a kind, returns figures to log. Every rank calls it.
Evaluator = Callable[[int, Callable[[str], dict[str, Tensor]]], dict[str, float]]


@dataclass(frozen=True)
class Job:
    folder: RunFolder
    seed: int
    config: TrainConfig
    optimizer: OptimizerConfig
    precision: Precision
    settings: dict[str, Any]  # all that defines the run, by key; a resume must match it
    rows: int  # of the training split
    # "train", and maybe "validation". It is not called for a finished run.
    open_splits: Callable[[], dict[str, Split]]
    build_method: Callable[[int], Method]  # from the planned number of steps
    initialize: Callable[[Method], None]  # for a fresh run that starts from other weights
    evaluate: Evaluator | None
    mirror: Callable[[dict[str, Any]], None]
    compile_cache: Path

    @property
    def steps(self) -> int:
        return self.config.total_steps(self.rows)

    @property
    def steps_per_epoch(self) -> float:
        return self.rows / self.config.global_batch

    def note_saved(self, step: int) -> None:
        self.folder.write_status(step, self.steps, self.steps_per_epoch, self.settings)


@dataclass
class Progress:
    """With the weights and the optimizer's shards, all the state of a run: randomness follows from `step`."""

    planned_steps: int  # as first resolved; the schedules keep to it if the run is extended
    steps_per_epoch: float
    step: int = 0
    updates: int = 0
    nonfinite_in_a_row: int = 0
    device_seconds: float = 0.0
    micro_batch_by_layout: dict[str, int] = field(default_factory=dict)  # what `auto` found


def find_resume_point(job: Job, ranks: Ranks) -> Checkpoint | None:
    """None only for a run that never saved. Call it holding the folder's lock."""
    folder = job.folder
    checkpoint, damaged = newest_sound(folder.checkpoints, ranks)
    if checkpoint is None:
        if ranks.first(lambda: folder.status() is not None or folder.model.exists()):
            raise FlowlmError(
                f"{folder.path} holds a run whose checkpoints are gone; restore one, or choose another output"
            )
    else:
        folder.refuse_changes(checkpoint.state["settings"], job.settings)
        progress_made = checkpoint.state["progress"]
        if job.steps < (fewest := max(progress_made["step"], progress_made["planned_steps"])):
            raise FlowlmError(
                f"train.steps: {folder.path} was planned or trained for {fewest} steps, and cannot shrink to "
                f"{job.steps}; to end it early, `flowlm export` a checkpoint"
            )
    ranks.first(lambda: set_aside(damaged))
    ranks.first(lambda: remove_unfinished(folder.checkpoints))
    return checkpoint
