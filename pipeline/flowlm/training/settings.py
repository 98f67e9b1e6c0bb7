"""The recipe's `train` section."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from flowlm.config import Section
from flowlm.devices import PrecisionChoice
from flowlm.errors import FlowlmError


class TrainConfig(Section):
    steps: PositiveInt | None = None  # if set, it replaces epochs
    epochs: PositiveFloat | None = None
    global_batch: PositiveInt = 512
    micro_batch: PositiveInt = 16
    zero_stage: Literal[0, 1, 2, 3] = 1
    precision: PrecisionChoice = "auto"
    compile: bool = True
    activation_checkpointing: bool = False
    loader_threads: PositiveInt = 4

    save_every: PositiveInt = 500
    keep_last: PositiveInt = 2
    keep_every: PositiveInt | None = None
    keep_epochs: list[PositiveFloat] = []
    log_every: PositiveInt = 1
    validate_every: PositiveInt | None = 500  # where the data has a validation split
    eval_every: PositiveInt | None = None
    eval_name: str = "main"

    max_nonfinite_steps: PositiveInt = 5
    time_limit_minutes: PositiveFloat | None = None
    stop_margin_seconds: NonNegativeFloat = 120.0  # before the end of a Slurm job
    peak_tflops: PositiveFloat | None = None  # of one device, for MFU; known for A100, H100 and H200

    @model_validator(mode="after")
    def _has_a_length(self) -> Self:
        if self.steps is None and self.epochs is None:
            raise ValueError("set train.steps or train.epochs")
        return self

    def total_steps(self, rows: int) -> int:
        steps = self.steps or int((self.epochs or 0) * (rows / self.global_batch))
        if steps == 0:
            raise FlowlmError(f"train.epochs: {self.epochs} epochs of {rows} rows is less than one step")
        return steps
