"""Self-conditioned samplers for the straight path. A state is any tensor with one row per sample."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flowlm.diffusion.path import FlowPath, interpolate

Denoiser = Callable[[Tensor, Tensor, float], Tensor]  # state, previous prediction, t -> clean prediction
Update = Callable[[Tensor, Tensor, float, float], Tensor]  # state, prediction, t, next t -> next state


class Point(NamedTuple):
    t: float
    state: Tensor
    prediction: Tensor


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


def walk(
    denoise: Denoiser, update: Update, pin: Callable[[Tensor], Tensor], start: Tensor, times: Sequence[float]
) -> Iterator[Point]:
    """One denoiser call at each time. `pin` writes the known part, such as a prompt, into a state."""
    point = None
    for t in times:
        if point is None:
            state, previous = pin(start), pin(torch.zeros_like(start))
        else:
            state, previous = pin(update(point.state, point.prediction, point.t, t)), point.prediction
        point = Point(t, state, pin(denoise(state, previous, t)))
        yield point
