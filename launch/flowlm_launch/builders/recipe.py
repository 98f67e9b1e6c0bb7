"""The recipe: every setting of a run, from raw data to scores."""

import re
from typing import Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from flowlm.config import Section, flatten
from flowlm.errors import suggest
from flowlm.evaluation.settings import EvalConfig
from flowlm.methods.generator import SamplerSettings
from flowlm.models.sizes import TransformerSize
from flowlm.training.optimizer import OptimizerConfig
from flowlm.training.settings import TrainConfig
from flowlm.training.tracking import WandbConfig
from flowlm_launch.published_figures import published_figures
from flowlm_launch.recipe_files import to_yaml
from flowlm_launch.starting_weights import InitConfig
from flowlm_prep.cache import CacheConfig
from flowlm_prep.prepare import DataConfig


def named_evaluations(evaluations: Any) -> Any:
    """Null removes an evaluation that a recipe inherits."""
    if not isinstance(evaluations, dict):
        return {} if evaluations is None else evaluations
    for name in evaluations:
        if not re.fullmatch(r"\w[\w+-]*", str(name)):
            raise ValueError(f"'{name}' names a folder, so it takes only letters, digits, _, + and -")
    return {name: config for name, config in evaluations.items() if config is not None}


class Recipe(Section):
    """The sections that every method has. A method's recipe narrows them, and adds its own."""

    DEFINING: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(("method", "seed", "model", "objective", "init", "optimizer"), True),
        "data": {"canvas"},
        "train": {"global_batch"},
    }

    method: str
    output: str = Field(min_length=1)
    seed: int = 42
    paper: str | None = None  # the shipped recipe whose published figures the report shows beside this run's
    data: DataConfig
    cache: CacheConfig = CacheConfig()
    init: InitConfig | None = None
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig
    model: TransformerSize
    sampler: SamplerSettings
    eval: dict[str, EvalConfig] = {}
    wandb: WandbConfig = WandbConfig()

    @field_validator("paper")
    @classmethod
    def _has_published_figures(cls, paper: str | None) -> str | None:
        if paper is not None and paper not in published_figures():
            raise ValueError(f"no published figures for '{paper}'; {suggest(paper, published_figures())}")
        return paper

    _named_evaluations = field_validator("eval", mode="before")(named_evaluations)

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.train.eval_every and self.train.eval_name not in self.eval:
            name = self.train.eval_name
            raise ValueError(f"train.eval_name: no eval '{name}'; {suggest(name, self.eval)}")
        for name, config in self.eval.items():
            for variant in config.variants(self.sampler, f"eval.{name}"):
                self.check_ema(f"eval.{name}", variant.ema)
        return self

    def check_ema(self, key: str, ema: float | None) -> None:
        if ema and ema not in self.optimizer.ema:
            raise ValueError(f"{key}: ema {ema} is not in optimizer.ema, {self.optimizer.ema}")

    def defining_settings(self) -> dict[str, Any]:
        """The keys whose change would change the weights. The data and frozen models count by content."""
        settings = self.model_dump(include=self.DEFINING)
        return flatten({**settings, "init": self.init and self.init.describe()})

    def to_yaml(self) -> str:
        """Complete, so that it means the same whatever it extended."""
        return to_yaml(self.model_dump())
