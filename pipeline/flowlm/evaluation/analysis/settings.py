"""An evaluation's `analysis` section."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from flowlm.config import Section
from flowlm.errors import FlowlmError
from flowlm.methods.elf_sampling import SamplerConfig


class AnalysisConfig(Section):
    limit: PositiveInt | None = None  # the first so many of the evaluation's problems
    seeds: list[int] = Field(default=[42], min_length=1)
    trajectory: bool = True
    # The NFEs at which the trajectory is decoded. None: 2, 3, 4, 6, 8, 12, ...
    exits: list[Annotated[int, Field(ge=2)]] | None = None
    # The times to which gold responses are corrupted, 0 being pure noise. Empty: no recovery.
    recovery: list[Annotated[float, Field(ge=0, le=1)]] = [0.0, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5]

    @field_validator("seeds", "exits", "recovery")
    @classmethod
    def _rising(cls, values: list | None) -> list | None:
        if values is not None and len(set(values)) < len(values):
            raise ValueError("lists a value twice")
        return values and sorted(values)

    @model_validator(mode="after")
    def _has_work(self) -> Self:
        if not self.trajectory and not self.recovery:
            raise ValueError("turns both analyses off; set it to null instead")
        return self

    def exits_for(self, sampler: SamplerConfig, key: str) -> list[int]:
        """Rising, always with the sampler's own NFE and the endpoint. `key` names the section in errors."""
        end = sampler.master_nfe
        if self.exits and self.exits[-1] > end:
            raise FlowlmError(f"{key}.exits: {self.exits[-1]} is past the trajectory's end, at {end} NFE")
        ladder = (base << doublings for base in (2, 3) for doublings in range(end.bit_length()))
        chosen = [nfe for nfe in ladder if nfe < end] if self.exits is None else self.exits
        return sorted({*chosen, sampler.nfe, end})
