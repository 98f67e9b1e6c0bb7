"""What the trainer knows of a method."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from flowlm.data.batches import Batch, Step


class Term(NamedTuple):
    """How one loss sum counts, over a whole optimizer step on all ranks."""

    scale: float  # the objective is the sum over terms of scale x sum
    items: float  # the log shows sum / items


class Method(nn.Module, ABC):
    """Everything that trains. Each forward must call the same modules in the same order on every rank."""

    # Modules that are compiled or use their children's weights directly, which ZeRO-3 must gather as one.
    # Their input must need a gradient, or DeepSpeed collects theirs too early.
    gathered_whole: tuple[type[nn.Module], ...] = ()

    # Whether micro-batches are filled by tokens, and so have any number of rows.
    has_varying_rows = False

    def augment(self, step: Step) -> Step:
        """A chance to change or reorder a step's rows before their features are fetched."""
        return step

    @abstractmethod
    def terms(self, step: Step) -> dict[str, Term]:
        """One term for each sum that `forward` returns."""

    @abstractmethod
    def flops(self, step: Step) -> float:
        """The matrix-product and attention work that the step needs."""

    @abstractmethod
    def draw(self, batch: Batch) -> Any:
        """The batch's random numbers: a function of seed, step and each row's position in the step."""

    @abstractmethod
    def forward(self, batch: Batch, draws: Any) -> dict[str, Tensor]:
        """Named loss sums."""


def objective(sums: Mapping[str, Tensor], terms: Mapping[str, Term]) -> Tensor:
    first, *rest = (sums[name] * term.scale for name, term in terms.items())
    return sum(rest, first)
