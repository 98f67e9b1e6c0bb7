"""ELF's straight path from noise (t = 0) to data (t = 1)."""

import numpy as np
from pydantic import Field, PositiveFloat
from torch import Tensor

from flowlm.config import Section


def logit_normal(normal: np.ndarray, mean: float, std: float) -> np.ndarray:
    return 1 / (1 + np.exp(-(mean + std * normal)))


def interpolate(clean: Tensor, noise: Tensor, t: Tensor | float, noise_scale: Tensor | float) -> Tensor:
    """z = t x + (1 - t) sigma eps"""
    return (t * clean).add_(noise * ((1 - t) * noise_scale))


class FlowPath(Section):
    noise_scale: PositiveFloat = 2.0
    time_mean: float = -1.5  # of logit(t)
    time_std: PositiveFloat = 0.8
    min_remaining: float = Field(default=0.05, gt=0, le=1)

    def draw_times(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return logit_normal(rng.standard_normal(count), self.time_mean, self.time_std)

    def remaining(self, t: np.ndarray | float) -> np.ndarray:
        """c = max(1 - t, floor), in the velocity v = (x - z) / c."""
        return np.maximum(1 - t, self.min_remaining)
