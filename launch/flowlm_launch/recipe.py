"""The recipe: every setting of a run, from raw data to scores."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from flowlm.config import Section, build, flatten
from flowlm.errors import suggest
from flowlm.evaluation.settings import EvalConfig
from flowlm.methods.alignment import RegConfig, RepaConfig
from flowlm.methods.elf_draws import ElfObjective
from flowlm.methods.elf_sampling import SamplerConfig
from flowlm.methods.features import EncoderConfig, TeacherConfig
from flowlm.models.elf import ElfSize
from flowlm.training.optimizer import OptimizerConfig
from flowlm.training.settings import TrainConfig
from flowlm.training.tracking import WandbConfig
from flowlm_launch.published_figures import published_figures
from flowlm_launch.recipe_files import apply_override, find_config, read_config, to_yaml
from flowlm_launch.starting_weights import InitConfig
from flowlm_prep.cache import CacheConfig
from flowlm_prep.prepare import DataConfig


class Recipe(Section):
    output: str = Field(min_length=1)
    seed: int = 42
    paper: str | None = None  # the shipped recipe whose published figures the report shows beside this run's
    data: DataConfig
    encoder: EncoderConfig = EncoderConfig()
    teacher: TeacherConfig = TeacherConfig()
    cache: CacheConfig = CacheConfig()
    model: ElfSize = ElfSize()
    objective: ElfObjective = ElfObjective()
    repa: RepaConfig = RepaConfig()
    reg: RegConfig = RegConfig()
    init: InitConfig | None = None
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig
    sampler: SamplerConfig = SamplerConfig()
    eval: dict[str, EvalConfig] = {}
    wandb: WandbConfig = WandbConfig()

    @field_validator("paper")
    @classmethod
    def _has_published_figures(cls, paper: str | None) -> str | None:
        if paper is not None and paper not in published_figures():
            raise ValueError(f"no published figures for '{paper}'; {suggest(paper, published_figures())}")
        return paper

    @field_validator("eval", mode="before")
    @classmethod
    def _null_removes_an_evaluation(cls, evaluations: Any) -> Any:
        if not isinstance(evaluations, dict):
            return {} if evaluations is None else evaluations
        for name in evaluations:
            if not re.fullmatch(r"\w[\w+-]*", str(name)):
                raise ValueError(f"'{name}' names a folder, so it takes only letters, digits, _, + and -")
        return {name: config for name, config in evaluations.items() if config is not None}

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.repa.enabled and self.repa.depth > self.model.depth:
            raise ValueError(f"repa.depth is {self.repa.depth}, past the model's {self.model.depth} blocks")
        if self.train.eval_every and self.train.eval_name not in self.eval:
            name = self.train.eval_name
            raise ValueError(f"train.eval_name: no eval '{name}'; {suggest(name, self.eval)}")
        for name, config in self.eval.items():
            for variant in config.variants(self.sampler, f"eval.{name}"):
                if variant.ema and variant.ema not in self.optimizer.ema:
                    raise ValueError(
                        f"eval.{name}: ema {variant.ema} is not in optimizer.ema, {self.optimizer.ema}"
                    )
        return self

    @property
    def has_teacher(self) -> bool:
        return self.repa.enabled or self.reg.enabled

    def defining_settings(self) -> dict[str, Any]:
        """The keys whose change would change the weights. The data and frozen models count by content."""
        include: Any = {
            **dict.fromkeys(("seed", "model", "objective", "repa", "reg", "init", "optimizer"), True),
            "data": {"canvas"},
            "encoder": {"layer", "latent_std", "live"},
            "teacher": {"live"},
            "cache": {"codec"},
            "train": {"global_batch"},
        }
        settings = self.model_dump(include=include)
        return flatten({**settings, "init": self.init and self.init.describe()})

    def to_yaml(self) -> str:
        """Complete, so that it means the same whatever it extended."""
        return to_yaml(self.model_dump())


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """`name` is a shipped recipe or a YAML file. Relative paths in it start from the working folder."""
    path = find_config(name, "recipes")
    values = {"output": f"runs/{path.stem}", **read_config(path, "recipes")}
    for override in overrides:
        apply_override(values, override, Recipe)
    recipe = build(Recipe, values)
    cache = recipe.cache.model_copy(update={"dir": _absolute(recipe.cache.dir)})
    return recipe.model_copy(update={"output": _absolute(recipe.output), "cache": cache})


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
