"""Sampling from ELF, on tensors. Text and REG travel as one flat state, [B, S x D + T]."""

from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from flowlm.cuda_graphs import Graphed
from flowlm.diffusion.grids import GridKind, early_stop_grid, full_span_grid
from flowlm.diffusion.path import FlowPath
from flowlm.diffusion.samplers import NoiseSource, Point, Prompts, euler, renoise, step_back, walk
from flowlm.methods.generator import MAX_NFE, SamplerSettings
from flowlm.models.elf import ElfNetwork, Latents
from flowlm.models.logits import OutputLayer
from flowlm.randomness import derive_rng


class SamplerConfig(SamplerSettings):
    nfe: int = Field(default=64, ge=2, le=MAX_NFE)  # network calls, the decoder's included
    guidance: PositiveFloat = 3.0  # SCCFG's w
    early_stop: bool = True  # False: full span
    rho: float = Field(default=8.0, ge=1, le=1024)
    grid: GridKind = "logit_normal"
    power: PositiveFloat = 0.5
    renoise: bool = False  # False: Euler
    eta: NonNegativeFloat = 1.2
    reg: bool = True  # False leaves REG out of the sequence
    sde_gamma: NonNegativeFloat = 0.0  # above 0, the original ELF's SDE sampler
    cfg: NonNegativeFloat = 1.0  # other than 1, classifier-free guidance, for a model trained with label drop
    canvas: PositiveInt | None = None  # of an elastic model; None: chosen from the prompt
    retry: bool = True  # on the next longer canvas, where no EOS came

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.early_stop and self.grid == "power" and self.nfe < 3:
            raise ValueError("the power grid with early_stop needs an nfe of at least 3")
        if self.sde_gamma and self.renoise:
            raise ValueError("sde_gamma and renoise are two ways to add noise; choose one")
        return self

    @property
    def network_calls(self) -> int:
        """Classifier-free guidance doubles the denoiser's."""
        return self.nfe if self.cfg == 1 else 2 * self.nfe - 1

    def canvas_fault(self, longest: int, is_elastic: bool) -> str | None:
        if self.canvas is None or self.canvas == longest or (is_elastic and self.canvas < longest):
            return None
        trained = f"on canvases up to {longest}" if is_elastic else f"on a fixed canvas of {longest}"
        return f"the sampler's canvas is {self.canvas}, and the model is trained {trained}"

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
        prompts.write_into(self.split(state).text)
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
        back = step_back(self.path, config.sde_gamma, lambda: next(draws))
        no_prompts = Prompts(torch.zeros_like(prompts.latents), prompts.is_prompt)

        def denoise(state: Tensor, previous: Tensor, t: float) -> Tensor:
            prediction = self.denoise(self.pin(state, prompts), previous, t, config.guidance)
            if config.cfg != 1:
                state, previous = (self.pin(each.clone(), no_prompts) for each in (state, previous))
                prediction = torch.lerp(
                    self.denoise(state, previous, t, config.guidance), prediction, config.cfg
                )
            return self.pin(prediction, prompts)

        start = next(draws) * self.path.noise_scale
        first_estimate = self.pin(torch.zeros_like(start), prompts)
        return walk(
            denoise, update, start, first_estimate, times.tolist(), back if config.sde_gamma else None
        )

    def endpoint(self, last: Point, config: SamplerConfig) -> Tensor:
        """What is decoded. Re-noising to t = 1 adds no noise, and so also ends at the last prediction."""
        if config.early_stop or config.renoise:
            return last.prediction
        return euler(self.path)(last.state, last.prediction, last.level, 1.0)

    def decoder_states(self, state: Tensor, guidance: float) -> Tensor:
        """The token head's input, [B, S, width]."""
        ones = state.new_ones(len(state))
        return self.network(
            self.split(state), self.split(torch.zeros_like(state)), ones, ones * guidance, ones
        ).last.text

    @cached_property
    def _output_layer(self) -> OutputLayer:
        """Made once, since it copies the largest matrix."""
        return self.network.token_head.layer("fp32")

    def decode(self, state: Tensor, guidance: float) -> tuple[Tensor, Tensor]:
        """Token ids [B, S], and each one's lead over the next best in logits."""
        states = self.decoder_states(state, guidance).flatten(0, 1)
        ids, margins = self.network.token_head.best(states, self._output_layer)
        return ids.view(len(state), -1), margins.view(len(state), -1)
