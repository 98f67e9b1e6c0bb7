"""LangFlow: its recipe, and what it builds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import field_validator, model_validator
from torch import Tensor

from flowlm.data.tokens import TokenSet
from flowlm.devices import Precision
from flowlm.errors import FlowlmError
from flowlm.evaluation.likelihood import LikelihoodSettings
from flowlm.methods.langflow import LangFlowMethod, LangFlowObjective
from flowlm.methods.langflow_generator import LangFlowSpec
from flowlm.methods.langflow_sampling import LangFlowSamplerConfig
from flowlm.methods.prompting import TextLayout
from flowlm.model_folder import network_weights
from flowlm.models.fitting import with_weights
from flowlm.models.langflow import LangFlowNetwork, LangFlowShape, LangFlowSize
from flowlm.models.published_langflow import read_langflow_checkpoint
from flowlm_launch.builders.base import Builder
from flowlm_launch.builders.recipe import Recipe, named_evaluations
from flowlm_prep.columns import Source
from flowlm_prep.prepare import DataConfig
from flowlm_prep.settings import Packing


class LikelihoodConfig(LikelihoodSettings):
    data: Source | None = None  # None: the validation split
    separate: bool | None = None  # whether a separator follows each document; None: as in training


class LangFlowRecipe(Recipe):
    method: Literal["langflow"] = "langflow"
    sampler: LangFlowSamplerConfig = LangFlowSamplerConfig()
    model: LangFlowSize = LangFlowSize()
    objective: LangFlowObjective = LangFlowObjective()
    likelihood: dict[str, LikelihoodConfig] = {}

    _named_likelihoods = field_validator("likelihood", mode="before")(named_evaluations)

    @model_validator(mode="after")
    def _langflow_sections_agree(self) -> Self:
        if self.data.packing is None or self.data.tokenizer is None:
            raise ValueError("LangFlow trains on plain text: set data.packing and data.tokenizer")
        if analysed := [name for name, config in self.eval.items() if config.analysis]:
            raise ValueError(
                f"eval.{analysed[0]}.analysis follows ELF's trajectory, which LangFlow does not have"
            )
        for name, config in self.likelihood.items():
            if name in self.eval:
                raise ValueError(f"eval.{name} and likelihood.{name} would write one folder; rename one")
            if config.data is None and self.data.validation is None:
                raise ValueError(f"likelihood.{name} needs its own data, or data.validation")
            self.check_ema(f"likelihood.{name}", config.ema)
        return self


class LangFlowBuilder(Builder[LangFlowRecipe, LangFlowSpec]):
    RECIPE = LangFlowRecipe

    def _corpus(self, config: LikelihoodConfig) -> DataConfig | None:
        data = self.recipe.data
        if config.data is None or data.packing is None:
            return None
        separate = data.packing.separate if config.separate is None else config.separate
        packing = Packing(frame=data.packing.frame, separate=separate)
        return DataConfig(train=config.data, canvas=data.canvas, packing=packing)

    def likelihoods(self) -> Mapping[str, tuple[LikelihoodSettings, DataConfig | None]]:
        return {name: (config, self._corpus(config)) for name, config in self.recipe.likelihood.items()}

    def _spec(self, text: TextLayout, shape: LangFlowShape, self_conditioned: bool) -> LangFlowSpec:
        return LangFlowSpec(
            text=text,
            sampler=self.recipe.sampler,
            shape=shape,
            schedule=self.recipe.objective.schedule,
            self_conditioned=self_conditioned,
        )

    def spec(self, text: TextLayout, tokens: TokenSet) -> LangFlowSpec:
        shape = LangFlowShape(**self.recipe.model.model_dump(), vocabulary=tokens.vocabulary.size)
        return self._spec(text, shape, self.recipe.objective.self_cond_prob > 0)

    def method(self, spec: LangFlowSpec, precision: Precision, planned_steps: int) -> LangFlowMethod:
        network = LangFlowNetwork(spec.shape, precision, self.recipe.train.activation_checkpointing)
        return LangFlowMethod(network, self.recipe.objective)

    def read_published(
        self, path: Path, ema: float | None, text: TextLayout, vocabulary: int
    ) -> tuple[LangFlowSpec, dict[str, Tensor], dict[str, Any]]:
        if ema is not None:
            raise FlowlmError("it holds one set of weights, so --ema does not apply")
        published = read_langflow_checkpoint(path)
        if (published.shape.vocabulary, published.canvas) != (vocabulary, text.canvas):
            raise FlowlmError(
                f"it has {published.shape.vocabulary} tokens and a canvas of {published.canvas}, "
                f"and the recipe {vocabulary} and {text.canvas}"
            )
        with_weights(lambda: LangFlowNetwork(published.shape, "fp32"), network_weights(published.weights))
        return self._spec(text, published.shape, published.self_conditioned), published.weights, {}
