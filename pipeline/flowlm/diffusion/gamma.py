"""LangFlow's path, z = alpha x + sigma eps, indexed by gamma = log(sigma^2 / alpha^2): large is noisy."""

import math
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

CUTOFF = 1e-5  # quantiles stay this far from 0 and 1

ScheduleKind = Literal["gumbel", "uniform_sigma2"]


def alpha_of(gamma: float) -> float:
    return math.sqrt(1 / (1 + math.exp(gamma)))


def sigma_of(gamma: float) -> float:
    return alpha_of(-gamma)


def noised(clean: Tensor, noise: Tensor, gamma: Tensor) -> Tensor:
    """clean and noise are [B, L, H], and gamma [B]."""
    gamma = gamma[:, None, None]
    return torch.sigmoid(-gamma).sqrt() * clean + torch.sigmoid(gamma).sqrt() * noise


def ode_step(state: Tensor, prediction: Tensor, gamma: float, next_gamma: float) -> Tensor:
    """Exact while the prediction is constant: d(z / sigma) = xhat d(alpha / sigma)."""
    sigma = sigma_of(next_gamma)
    rise = math.exp(-next_gamma / 2) - math.exp(-gamma / 2)
    return (state * (sigma / sigma_of(gamma))).add_(prediction, alpha=sigma * rise)


def gumbel_curve(gamma: Tensor, gumbel: Tensor) -> Tensor:
    """The fitted loss, H F(gamma), for gumbel = (location, scale, entropy H)."""
    location, scale, entropy = gumbel
    # Far below the location F is 0; the clamp keeps its gradient from being 0 x infinity.
    return entropy * torch.exp(-torch.exp(((location - gamma) / scale).clamp(max=30)))


class Levels(NamedTuple):
    gamma: Tensor
    density: Tensor  # of the schedule at each gamma


def levels_at(kind: ScheduleKind, quantiles: Tensor, gumbel: Tensor) -> Levels:
    """The schedule's gammas, which carry no gradient. `quantiles` are fp64, since they come close to 1."""
    q = quantiles.clamp(CUTOFF, 1 - CUTOFF)
    if kind == "uniform_sigma2":
        return Levels(q.logit().float(), (q * (1 - q)).float())
    location, scale, _ = gumbel.detach()
    return Levels((location - scale * (-q.log()).log()).float(), (-q * q.log() / scale).float())


def gamma_grid(kind: ScheduleKind, quantiles: np.ndarray, gumbel: Tensor) -> list[float]:
    return levels_at(kind, torch.from_numpy(quantiles), gumbel.cpu()).gamma.tolist()
