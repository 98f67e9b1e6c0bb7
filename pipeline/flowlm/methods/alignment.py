"""REPA and REG: the two ways in which a teacher shapes the student."""

import itertools
import math

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from flowlm.config import Section
from flowlm.devices import Precision, autocast
from flowlm.models.layers import xavier_linears


class RepaConfig(Section):
    enabled: bool = False
    weight: PositiveFloat = 0.5
    depth: PositiveInt = 4  # the student block that is aligned, from 1
    teacher_layer: PositiveInt = 20
    shift: NonNegativeInt = 0  # the student at position i is aligned with the teacher at i - shift
    projector_width: PositiveInt = 2048
    projector_layers: PositiveInt = 3
    end_fraction: float = Field(default=1.0, gt=0, le=1)

    def is_on(self, step: int, planned_steps: int) -> bool:
        # Rounded first, so that two thirds written as a decimal cuts where two thirds would.
        cut_off = math.ceil(round(self.end_fraction * planned_steps, 6))
        return self.enabled and (self.end_fraction == 1 or step < cut_off)


class RegConfig(Section):
    enabled: bool = False
    weight: PositiveFloat = 0.1
    teacher_layer: PositiveInt = 24


class RepaProjector(nn.Module):
    def __init__(self, config: RepaConfig, student_width: int, teacher_width: int) -> None:
        super().__init__()
        widths = [student_width, *[config.projector_width] * (config.projector_layers - 1), teacher_width]
        layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.SiLU())]
        self.layers = nn.Sequential(*layers[:-1])
        xavier_linears(self)

    def forward(self, student: Tensor, teacher: Tensor, precision: Precision) -> Tensor:
        """The sum of max(0, 1 - cosine) over the positions [N, width]."""
        with autocast(student.device, precision):
            projected = self.layers(student)
        return torch.relu(1 - F.cosine_similarity(projected.float(), teacher, dim=-1)).sum()
