"""The change in log density along the probability-flow ODE, by Hutchinson's estimator."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from flowlm.diffusion.gamma import sigma_of

Solver = Literal["euler", "heun2"]
Predictor = Callable[[Tensor, float], Tensor]  # z and gamma -> the clean prediction


class OdeTerms(NamedTuple):
    """In nats a row. With the reconstruction loss, they sum to an upper bound on -log p."""

    flow: Tensor
    prior: Tensor


def _slopes(
    predict: Predictor, scaled: Tensor, gamma: float, probe: Tensor, keep: Tensor
) -> tuple[Tensor, Tensor]:
    """d(z / sigma) and d(flow), for each unit of alpha / sigma."""
    with torch.enable_grad():
        z = (scaled * sigma_of(gamma)).requires_grad_()
        prediction = predict(z, gamma) * keep
        (pulled_back,) = torch.autograd.grad(prediction, z, probe)
    divergence = (pulled_back * probe).sum((1, 2), dtype=torch.float64)
    return prediction.detach(), -sigma_of(gamma) * divergence


@torch.no_grad()
def ode_terms(
    predict: Predictor,
    scaled: Tensor,
    gammas: Sequence[float],
    solver: Solver,
    next_probe: Callable[[], Tensor],
    is_counted: Tensor,
) -> OdeTerms:
    """Carry `scaled`, which is z / sigma [B, L, H], up the rising `gammas`. `is_counted` is [B, L]."""
    keep = is_counted[..., None]
    flow = scaled.new_zeros(len(scaled), dtype=torch.float64)
    for gamma, next_gamma in itertools.pairwise(gammas):
        step = math.exp(-next_gamma / 2) - math.exp(-gamma / 2)
        slope, flow_slope = _slopes(predict, scaled, gamma, next_probe() * keep, keep)
        if solver == "heun2":
            at_end = _slopes(predict, scaled + step * slope, next_gamma, next_probe() * keep, keep)
            slope, flow_slope = (slope + at_end[0]) / 2, (flow_slope + at_end[1]) / 2
        scaled, flow = scaled + step * slope, flow + step * flow_slope
    return OdeTerms(flow, ((scaled.square() - 1) / 2 * keep).sum((1, 2), dtype=torch.float64))
