"""Self-conditioned samplers. A state is any tensor with one row per sample."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flowlm.diffusion.path import FlowPath, interpolate

# A level is ELF's t or LangFlow's gamma.
Denoiser = Callable[[Tensor, Tensor, float], Tensor]  # state, previous prediction, level -> clean prediction
Update = Callable[
    [Tensor, Tensor, float, float], Tensor
]  # state, prediction, level, next level -> next state
Detour = Callable[[Tensor, float, float], tuple[Tensor, float]]  # state, level, next level -> state, level
NoiseSource = Callable[[str, int], Tensor]  # a name for the draw, a size -> unit normals [B, size]


class Point(NamedTuple):
    level: float
    state: Tensor
    prediction: Tensor


class Prompts(NamedTuple):
    latents: Tensor  # [B, P, D], P being the longest prompt
    is_prompt: Tensor  # [B, P, 1]

    def write_into(self, canvas: Tensor) -> Tensor:
        start = canvas[:, : self.latents.shape[1]]
        start.copy_(torch.where(self.is_prompt, self.latents, start))
        return canvas


def walk(
    denoise: Denoiser,
    update: Update,
    start: Tensor,
    first_estimate: Tensor,
    levels: Sequence[float],
    detour: Detour | None = None,
) -> Iterator[Point]:
    """One denoiser call for each level. `detour` moves the state before each call but the last."""
    state, prediction = start, first_estimate
    for level, next_level in zip(levels, [*levels[1:], None], strict=True):
        if detour is not None and next_level is not None:
            state, level = detour(state, level, next_level)
        prediction = denoise(state, prediction, level)
        yield Point(level, state, prediction)
        if next_level is not None:
            state = update(state, prediction, level, next_level)


def euler(path: FlowPath) -> Update:
    """z' = z + dt (xhat - z) / c"""
    return lambda state, prediction, t, next_t: torch.lerp(
        state, prediction, (next_t - t) / float(path.remaining(t))
    )


def renoise(path: FlowPath, eta: float, fresh_noise: Callable[[], Tensor]) -> Update:
    """z' = t' xhat + (1 - t') eta sigma eps, with a new eps each time."""
    return lambda _, prediction, __, next_t: interpolate(
        prediction, fresh_noise(), next_t, eta * path.noise_scale
    )


def step_back(path: FlowPath, churn: float, fresh_noise: Callable[[], Tensor]) -> Detour:
    """ELF's SDE: with a = 1 - churn dt, go to time a t and state a z + (1 - a) sigma eps."""

    def detour(state: Tensor, t: float, next_t: float) -> tuple[Tensor, float]:
        kept = min(1.0, max(0.0, 1 - churn * (next_t - t)))
        return interpolate(state, fresh_noise(), kept, path.noise_scale), kept * t

    return detour
