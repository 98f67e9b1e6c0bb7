"""What a method gives the stages."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

from flowlm.data.tokens import TokenSet
from flowlm.devices import Precision
from flowlm.evaluation.likelihood import LikelihoodSettings
from flowlm.methods.elastic import Elastic
from flowlm.methods.generator import ModelSpec
from flowlm.methods.interface import Method
from flowlm.methods.prompting import TextLayout
from flowlm.pretrained import Pretrained
from flowlm_launch.builders.recipe import Recipe
from flowlm_prep.cache import Feature
from flowlm_prep.prepare import DataConfig

R = TypeVar("R", bound=Recipe)
Spec = TypeVar("Spec", bound=ModelSpec)


class Builder(ABC, Generic[R, Spec]):
    """The defaults are those of a method with no frozen model."""

    RECIPE: ClassVar[type[Recipe]]

    def __init__(self, recipe: R) -> None:
        self.recipe = recipe

    @cached_property
    def frozen(self) -> dict[str, Pretrained]:
        """The pretrained models whose features training reads, by role."""
        return {}

    @property
    def bundled(self) -> dict[str, Pretrained]:
        """Those that an exported model carries, by folder name."""
        return {}

    def check(self) -> None:
        """Refuse frozen models that cannot serve, without loading them."""

    def features(self, precision: Precision) -> dict[str, Feature]:
        """By role. New each time: a frozen model is loaded on first use and freed with its feature."""
        return {}

    def is_live(self, role: str) -> bool:
        return False

    def trim(self, role: str, tokens: TokenSet) -> Elastic | None:
        """The elastic canvas, if this feature's cache may be made for it alone."""
        return None

    def likelihoods(self) -> Mapping[str, tuple[LikelihoodSettings, DataConfig | None]]:
        """Likelihood evaluations by name, each with its corpus; None stands for the validation split."""
        return {}

    def data_dependent_settings(self, spec: Spec) -> dict[str, Any]:
        """What a resume must match besides the recipe, the training rows and the frozen models."""
        return {}

    @abstractmethod
    def spec(self, text: TextLayout, tokens: TokenSet) -> Spec: ...

    @abstractmethod
    def method(self, spec: Spec, precision: Precision, planned_steps: int) -> Method: ...

    @abstractmethod
    def read_published(
        self, path: Path, ema: float | None, text: TextLayout, vocabulary: int
    ) -> tuple[Spec, dict[str, Tensor], dict[str, Any]]:
        """The authors' checkpoint as a spec, a state dict of the method, and facts on where it came from."""
