"""Sampling from ELF, on tensors. Text and REG travel as one flat state, [B, S x D + T]."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor

from flowlm.config import Section
from flowlm.cuda_graphs import Graphed
from flowlm.diffusion.grids import GridKind, early_stop_grid, full_span_grid
from flowlm.diffusion.path import FlowPath
from flowlm.diffusion.samplers import Point, euler, renoise, walk
from flowlm.models.elf import ElfNetwork, Latents
from flowlm.randomness import derive_rng


class SamplerConfig(Section):
    nfe: int = Field(default=64, ge=2, le=65536)  # network calls, the decoder's included
    guidance: PositiveFloat = 3.0  # SCCFG's w
    early_stop: bool = True  # False: full span
    rho: float = Field(default=8.0, ge=1, le=1024)
    grid: GridKind = "logit_normal"
    power: PositiveFloat = 0.5
    renoise: bool = False  # False: Euler
    eta: NonNegativeFloat = 1.2
    reg: bool = True  # False leaves REG out of the sequence

    @model_validator(mode="after")
    def _power_grid_has_two_ends(self) -> Self:
        if self.early_stop and self.grid == "power" and self.nfe < 3:
            raise ValueError("the power grid with early_stop needs an nfe of at least 3")
        return self

    def times(self, path: FlowPath, seed: int) -> np.ndarray:
        """When the denoiser is called: nfe - 1 times. All problems of a seed share them."""
        rng = derive_rng(seed, "grid", self.nfe)
        if self.early_stop:
            return early_stop_grid(self.grid, self.nfe, self.rho, self.power, path, rng)
        return self.master_times(path, seed)

    @property
    def master_nfe(self) -> int:
        """The cost of not stopping early."""
        return round(self.rho * self.nfe) if self.early_stop else self.nfe

    def master_times(self, path: FlowPath, seed: int) -> np.ndarray:
        """The denoiser's times without the early stop. `times` is their prefix, except on a power grid."""
        rng = derive_rng(seed, "grid", self.nfe)
        return full_span_grid(self.grid, self.master_nfe, self.power, path, rng)[:-1]


class Prompts(NamedTuple):
    latents: Tensor  # [B, P, D], P being the longest prompt
    is_prompt: Tensor  # [B, P, 1]


# Given a name for the draw and a size, unit normals [B, size].
NoiseSource = Callable[[str, int], Tensor]


class ElfSampler:
    def __init__(self, network: ElfNetwork, path: FlowPath, canvas: int, graphed: bool = False) -> None:
        self.network, self.path, self.canvas = network, path, canvas
        self._text_size = canvas * network.shape.latent_width
        self._predict = Graphed(self._clean_prediction) if graphed else self._clean_prediction

    def split(self, state: Tensor) -> Latents:
        text, reg = state[:, : self._text_size], state[:, self._text_size :]
        return Latents(text.unflatten(1, (self.canvas, -1)), reg if reg.shape[1] else None)

    @staticmethod
    def join(latents: Latents) -> Tensor:
        text = latents.text.flatten(1)
        return text if latents.reg is None else torch.cat([text, latents.reg], dim=1)

    def _clean_prediction(self, state: Tensor, previous: Tensor, t: Tensor, w: Tensor) -> Tensor:
        hidden = self.network(self.split(state), self.split(previous), t, w, torch.zeros_like(t))
        return self.join(self.network.predict(hidden))

    def denoise(self, state: Tensor, previous: Tensor, t: float, guidance: float) -> Tensor:
        return self._predict(state, previous, *(state.new_full((len(state),), v) for v in (t, guidance)))

    def pin(self, state: Tensor, prompts: Prompts) -> Tensor:
        """Write the clean prompts into `state`."""
        start = self.split(state).text[:, : prompts.latents.shape[1]]
        start.copy_(torch.where(prompts.is_prompt, prompts.latents, start))
        return state

    def noise(self, source: NoiseSource, name: str, config: SamplerConfig) -> Tensor:
        """Text and REG are drawn apart, so that leaving REG out does not change the text's noise."""
        text, reg_width = source(name, self._text_size), self.network.shape.reg_width
        return (
            torch.cat([text, source(f"{name}-reg", reg_width)], dim=1) if reg_width and config.reg else text
        )

    def walk(
        self, prompts: Prompts, config: SamplerConfig, times: np.ndarray, source: NoiseSource
    ) -> Iterator[Point]:
        draws = (self.noise(source, f"noise-{index}", config) for index in range(len(times)))
        update = renoise(self.path, config.eta, lambda: next(draws)) if config.renoise else euler(self.path)
        return walk(
            lambda state, previous, t: self.denoise(state, previous, t, config.guidance),
            update,
            lambda state: self.pin(state, prompts),
            next(draws) * self.path.noise_scale,
            times.tolist(),
        )

    def endpoint(self, last: Point, config: SamplerConfig) -> Tensor:
        """What is decoded. Re-noising to t = 1 adds no noise, and so also ends at the last prediction."""
        if config.early_stop or config.renoise:
            return last.prediction
        return euler(self.path)(last.state, last.prediction, last.t, 1.0)

    def decoder_states(self, state: Tensor, guidance: float) -> Tensor:
        """The token head's input, [B, S, width]."""
        ones = state.new_ones(len(state))
        return self.network(
            self.split(state), self.split(torch.zeros_like(state)), ones, ones * guidance, ones
        ).last.text

    def decode(self, state: Tensor, guidance: float) -> tuple[Tensor, Tensor]:
        """Token ids [B, S], and each one's lead over the next best in logits."""
        ids, margins = self.network.token_head.best(self.decoder_states(state, guidance).flatten(0, 1))
        return ids.view(len(state), -1), margins.view(len(state), -1)
