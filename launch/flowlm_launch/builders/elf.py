"""ELF and ELF-REG: their recipe, and what it builds."""

from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator
from torch import Tensor

from flowlm.data.tokens import TokenSet
from flowlm.devices import Precision
from flowlm.digests import fingerprint
from flowlm.errors import FlowlmError
from flowlm.evaluation.tasks import TASKS, Task
from flowlm.evaluation.tasks.measured import MeasuredTask
from flowlm.methods.alignment import RegConfig, RepaConfig
from flowlm.methods.elastic import CanvasLadder, Elastic, ElasticConfig
from flowlm.methods.elf import ElfMethod
from flowlm.methods.elf_draws import ElfObjective
from flowlm.methods.elf_generator import BUNDLED_ENCODER, ElfSpec, EncoderSpec
from flowlm.methods.elf_sampling import SamplerConfig
from flowlm.methods.features import EncoderConfig, EncoderFeature, TeacherConfig, TeacherFeature
from flowlm.methods.prompting import TextLayout
from flowlm.model_folder import network_weights
from flowlm.models.elf import ElfNetwork, ElfShape, ElfSize
from flowlm.models.fitting import with_weights
from flowlm.models.published import elf_shape_of, from_published, read_elf_checkpoint
from flowlm.pretrained import Pretrained
from flowlm_launch.builders.base import Builder
from flowlm_launch.builders.recipe import Recipe
from flowlm_prep.cache import Feature
from flowlm_prep.cache_checks import check_layer, width_of
from flowlm_prep.tiny_models import find_frozen


class ElfRecipe(Recipe):
    DEFINING: ClassVar[dict[str, Any]] = Recipe.DEFINING | {
        "repa": True,
        "reg": True,
        "elastic": True,
        "encoder": {"layer", "latent_std", "live"},
        "teacher": {"live"},
        "cache": {"codec"},
    }

    method: Literal["elf"] = "elf"
    sampler: SamplerConfig = SamplerConfig()
    encoder: EncoderConfig = EncoderConfig()
    teacher: TeacherConfig = TeacherConfig()
    model: ElfSize = ElfSize()
    objective: ElfObjective = ElfObjective()
    repa: RepaConfig = RepaConfig()
    reg: RegConfig = RegConfig()
    elastic: ElasticConfig | None = None

    @model_validator(mode="after")
    def _elf_sections_agree(self) -> Self:
        if self.repa.enabled and self.repa.depth > self.model.depth:
            raise ValueError(f"repa.depth is {self.repa.depth}, past the model's {self.model.depth} blocks")
        if self.objective.label_drop_prob and not self.encoder.live:
            raise ValueError(
                "objective.label_drop_prob changes the encoder's states, so it needs encoder.live=true"
            )
        if self.elastic and (self.data.packing or self.elastic.canvases[-1] >= self.data.canvas):
            raise ValueError("elastic.canvases must be shorter than data.canvas, and the rows not packed")
        for name, config in self.eval.items():
            for variant in config.variants(self.sampler, f"eval.{name}"):
                if (
                    fault := variant.sampler.canvas_fault(self.data.canvas, self.elastic is not None)
                ) is not None:
                    raise ValueError(f"eval.{name}: {fault}, by this recipe")
                if variant.sampler.cfg != 1 and not self.objective.label_drop_prob:
                    raise ValueError(f"eval.{name}: cfg needs a model trained with objective.label_drop_prob")
            if self.data.packing and config.task != "gen-ppl":
                raise ValueError(
                    f"eval.{name}: on packed text ELF takes no prompts; use gen-ppl, or eval.{name}=null"
                )
            if config.analysis is not None:
                if issubclass(TASKS.get(config.task, Task), MeasuredTask):
                    raise ValueError(
                        f"eval.{name}.analysis needs right and wrong answers, and {config.task} has none"
                    )
                own = config.variants(self.sampler, f"eval.{name}")[0].sampler
                config.analysis.exits_for(own, f"eval.{name}.analysis")
        return self


class ElfBuilder(Builder[ElfRecipe, ElfSpec]):
    RECIPE = ElfRecipe

    @cached_property
    def frozen(self) -> dict[str, Pretrained]:
        recipe = self.recipe
        has_teacher = recipe.repa.enabled or recipe.reg.enabled
        configs = {"encoder": recipe.encoder, **({"teacher": recipe.teacher} if has_teacher else {})}
        return {role: find_frozen(c.model, c.revision, Path(recipe.cache.dir)) for role, c in configs.items()}

    @cached_property
    def _encoder(self) -> Pretrained:
        """Alone, since importing and exporting need no teacher."""
        return find_frozen(
            self.recipe.encoder.model, self.recipe.encoder.revision, Path(self.recipe.cache.dir)
        )

    @property
    def bundled(self) -> dict[str, Pretrained]:
        return {} if self._encoder.commit else {BUNDLED_ENCODER: self._encoder}

    def check(self) -> None:
        recipe, canvas = self.recipe, self.recipe.data.canvas
        check_layer(self._encoder, "encoder.layer", recipe.encoder.layer, canvas)
        for name, term in (("repa", recipe.repa), ("reg", recipe.reg)):
            if term.enabled:
                check_layer(self.frozen["teacher"], f"{name}.teacher_layer", term.teacher_layer, canvas)

    def features(self, precision: Precision) -> dict[str, Feature]:
        recipe = self.recipe
        encoder = EncoderFeature(self._encoder, recipe.encoder.layer, recipe.encoder.latent_std, precision)
        if "teacher" not in self.frozen:
            return {"encoder": encoder}
        repa, reg = (term.teacher_layer if term.enabled else None for term in (recipe.repa, recipe.reg))
        return {
            "encoder": encoder,
            "teacher": TeacherFeature(
                self.frozen["teacher"], repa, reg, precision, repa_shift=recipe.repa.shift
            ),
        }

    def is_live(self, role: str) -> bool:
        return getattr(self.recipe, role).live

    def _ladder(self, tokens: TokenSet) -> CanvasLadder | None:
        config, rows = self.recipe.elastic, tokens.splits["train"]
        return CanvasLadder.fitted(config, rows.canvas, rows.prompt_len, rows.total_len) if config else None

    def trim(self, role: str, tokens: TokenSet) -> Elastic | None:
        config = self.recipe.elastic
        if role == "encoder" and config and config.cache != "full" and (ladder := self._ladder(tokens)):
            return Elastic(config, ladder)
        return None

    def data_dependent_settings(self, spec: ElfSpec) -> dict[str, Any]:
        return {"model.restrict_vocabulary, as tokens": fingerprint(spec.shape.head_tokens)}

    def _spec(self, text: TextLayout, shape: ElfShape) -> ElfSpec:
        recipe = self.recipe
        encoder = EncoderSpec(
            model=self._encoder.name if self._encoder.commit else BUNDLED_ENCODER,
            commit=self._encoder.commit,
            layer=recipe.encoder.layer,
            latent_std=recipe.encoder.latent_std,
        )
        return ElfSpec(
            text=text, sampler=recipe.sampler, shape=shape, path=recipe.objective.path, encoder=encoder
        )

    def spec(self, text: TextLayout, tokens: TokenSet) -> ElfSpec:
        recipe = self.recipe
        shape = ElfShape(
            **recipe.model.model_dump(),
            latent_width=width_of(self._encoder),
            reg_width=width_of(self.frozen["teacher"]) if recipe.reg.enabled else None,
            vocabulary=tokens.vocabulary.size,
            head_tokens=tokens.response_tokens() if recipe.model.restrict_vocabulary else None,
        )
        return self._spec(text, shape).model_copy(update={"ladder": self._ladder(tokens)})

    def method(self, spec: ElfSpec, precision: Precision, planned_steps: int) -> ElfMethod:
        recipe = self.recipe
        network = ElfNetwork(spec.shape, precision, recipe.train.activation_checkpointing)
        teacher_width = width_of(self.frozen["teacher"]) if recipe.repa.enabled else None
        elastic = Elastic(recipe.elastic, spec.ladder) if recipe.elastic and spec.ladder else None
        return ElfMethod(
            network, recipe.objective, recipe.repa, recipe.reg, teacher_width, planned_steps, elastic
        )

    def read_published(
        self, path: Path, ema: float | None, text: TextLayout, vocabulary: int
    ) -> tuple[ElfSpec, dict[str, Tensor], dict[str, Any]]:
        check_layer(self._encoder, "encoder.layer", self.recipe.encoder.layer, text.canvas)
        tensors, source = read_elf_checkpoint(path, ema)
        shape = elf_shape_of(tensors)
        if shape.latent_width != (width := width_of(self._encoder)):
            raise FlowlmError(
                f"final_layer.linear.weight gives latents of width {shape.latent_width}, "
                f"and the recipe's encoder '{self._encoder.name}' has {width}"
            )
        if not vocabulary <= shape.vocabulary <= self._encoder.config().get_text_config().vocab_size:
            raise FlowlmError(
                f"unembed_bias has {shape.vocabulary} tokens, and the recipe's tokenizer {vocabulary}"
            )
        weights = from_published(tensors)
        with_weights(lambda: ElfNetwork(shape, "fp32"), network_weights(weights))
        return self._spec(text, shape), weights, source
