"""The recipe's `train` section."""

from typing import Any, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from flowlm.config import Section
from flowlm.devices import PrecisionChoice
from flowlm.errors import FlowlmError
from flowlm.models.attention import AttentionChoice


class TrainConfig(Section):
    steps: PositiveInt | None = None  # if set, it replaces epochs
    epochs: PositiveFloat | None = None
    global_batch: PositiveInt = 512
    micro_batch: PositiveInt | Literal["auto"] = "auto"  # auto: the largest that fits
    zero_stage: Literal[0, 1, 2, 3] = 1
    precision: PrecisionChoice = "auto"
    compile: bool = True
    attention: AttentionChoice = "auto"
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

    @field_validator("micro_batch", mode="before")
    @classmethod
    def _rows_or_auto(cls, value: Any) -> Any:
        if value != "auto" and (type(value) is not int or value < 1):
            raise ValueError(f"should be auto or a number of rows from 1, not {value!r}")
        return value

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
