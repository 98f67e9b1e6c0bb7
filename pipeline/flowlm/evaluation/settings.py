"""The recipe's `eval` section: named evaluations."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import Field, PositiveInt, field_validator

from flowlm.config import build
from flowlm.devices import PrecisionChoice
from flowlm.evaluation.analysis.settings import AnalysisConfig
from flowlm.evaluation.tasks import TaskConfig
from flowlm.methods.generator import SamplerSettings


class Variant(NamedTuple):
    """One point of a sweep."""

    label: str  # "" for the evaluation's own settings
    ema: float | None  # 0: the raw weights; None: those that the run exports
    sampler: Any  # the settings of the method's own sampler


class EvalConfig(TaskConfig):
    seeds: list[int] = Field(default=[42], min_length=1)
    ema: float | None = Field(default=None, ge=0, lt=1)
    sampler: dict[str, Any] = {}  # changes to the recipe's sampler
    # Keys of `sampler`, or `ema`, each with its values; every combination runs. A list holds several grids.
    sweep: list[dict[str, list[Any]]] = []
    batch: PositiveInt = 64
    precision: PrecisionChoice = "auto"
    compile: bool | None = None  # None: on a GPU
    cut_prompts_at: PositiveInt | None = None
    analysis: AnalysisConfig | None = None

    @field_validator("seeds", mode="before")
    @classmethod
    def _distinct_seeds(cls, seeds: Any) -> Any:
        if isinstance(seeds, list) and len(set(map(str, seeds))) < len(seeds):
            raise ValueError("lists a seed twice")
        return seeds

    @field_validator("sweep", mode="before")
    @classmethod
    def _one_grid_or_many(cls, sweep: Any) -> Any:
        return [sweep] if isinstance(sweep, dict) else sweep

    def variants(self, default: SamplerSettings, key: str) -> Sequence[Variant]:
        """The evaluation's own settings, then its sweep. `key` names the evaluation in errors."""
        own = build(type(default), {**default.model_dump(), **self.sampler}, f"{key}.sampler")
        variants = {"": Variant("", self.ema, own)}
        for grid in filter(None, self.sweep):
            for values in itertools.product(*grid.values()):
                changes = dict(zip(grid, values, strict=True))
                label = ",".join(f"{name}={str(value).lower()}" for name, value in changes.items())
                ema = build(
                    EvalConfig, {"task": self.task, "ema": changes.pop("ema", self.ema)}, f"{key}.sweep"
                ).ema
                sampler = build(type(default), {**own.model_dump(), **changes}, f"{key}.sweep")
                variants[label] = Variant(label, ema, sampler)
        return list(variants.values())
