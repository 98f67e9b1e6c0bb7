"""The times at which a sampler calls the denoiser."""

from typing import Literal

import numpy as np

from flowlm.diffusion.path import FlowPath

GridKind = Literal["logit_normal", "uniform", "power"]


def full_span_grid(
    kind: GridKind, points: int, power: float, path: FlowPath, rng: np.random.Generator
) -> np.ndarray:
    """`points` rising times from 0 to 1."""
    if kind == "logit_normal":
        return np.concatenate([[0.0], np.sort(path.draw_times(rng, points - 2)), [1.0]])
    return np.linspace(0, 1, points) ** (power if kind == "power" else 1)


def early_stop_grid(
    kind: GridKind, nfe: int, rho: float, power: float, path: FlowPath, rng: np.random.Generator
) -> np.ndarray:
    """The first nfe - 1 times of a grid for rho x nfe. A power grid ends where a logit-normal would."""
    master_kind = "logit_normal" if kind == "power" else kind
    times = full_span_grid(master_kind, round(rho * nfe), power, path, rng)[: nfe - 1]
    return power_grid(times[-1], len(times), power) if kind == "power" else times


def power_grid(end: float, points: int, power: float) -> np.ndarray:
    return end * np.linspace(0, 1, points) ** power
