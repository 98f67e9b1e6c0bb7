"""Sampling from LangFlow and bounding its likelihood, on tensors."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor

from flowlm.cuda_graphs import Graphed
from flowlm.diffusion.gamma import CUTOFF, ScheduleKind, gamma_grid, noised, ode_step, sigma_of
from flowlm.diffusion.likelihood import Solver, ode_terms
from flowlm.diffusion.samplers import Point, Prompts, walk
from flowlm.methods.generator import MAX_NFE, SamplerSettings
from flowlm.models.langflow import LangFlowNetwork, Tokens

# attached: the true divergence. detached: the authors' first release, not a bound. off: no first pass.
SelfConditioning = Literal["attached", "detached", "off"]


class LangFlowSamplerConfig(SamplerSettings):
    nfe: int = Field(default=128, ge=2, le=MAX_NFE)  # network calls, the read-out included
    temperature: PositiveFloat = 1.0


class Bound(NamedTuple):
    """In nats a row; their sum bounds -log p from above."""

    reconstruction: Tensor
    flow: Tensor
    prior: Tensor


class LangFlowSampler:
    def __init__(
        self, network: LangFlowNetwork, schedule: ScheduleKind, self_conditioned: bool, graphed: bool = False
    ) -> None:
        self.network, self.schedule, self.self_conditioned = network, schedule, self_conditioned
        self._features = Graphed(network) if graphed else network

    @cached_property
    def tokens(self) -> Tokens:
        with torch.no_grad():
            return self.network.tokens()

    def gammas(self, quantiles: np.ndarray) -> list[float]:
        return gamma_grid(self.schedule, quantiles, self.network.gumbel())

    def grid(self, nfe: int) -> list[float]:
        """Falling gammas at even quantiles, so that each step removes about as much uncertainty."""
        return self.gammas(np.linspace(1 - CUTOFF, CUTOFF, nfe))

    def features(self, z: Tensor, previous: Tensor, gamma: float) -> Tensor:
        estimate = previous if self.self_conditioned else torch.zeros_like(z)
        return self._features(z, estimate, z.new_full((len(z),), gamma))

    def walk(
        self, prompts: Prompts, noise: Tensor, gammas: Sequence[float], temperature: float
    ) -> Iterator[Point]:
        """A call at each gamma but the last. A prompt starts on its noised path, and with its prediction
        held at the true embeddings the ODE keeps it there.
        """

        def denoise(z: Tensor, previous: Tensor, gamma: float) -> Tensor:
            return prompts.write_into(
                self.tokens.mean_embedding(self.features(z, previous, gamma), temperature)
            )

        prompt_noise = noise[:, : prompts.latents.shape[1]]
        on_path = noised(prompts.latents, prompt_noise, noise.new_full((len(noise),), gammas[0]))
        start = Prompts(on_path, prompts.is_prompt).write_into(noise.clone())
        return walk(denoise, ode_step, start, torch.zeros_like(start), gammas[:-1])

    def read_out(self, point: Point, gamma: float) -> Tensor:
        """The features after one more step, to `gamma`."""
        return self.features(
            ode_step(point.state, point.prediction, point.level, gamma), point.prediction, gamma
        )

    def best_tokens(self, features: Tensor) -> Tensor:
        return self.tokens.layer.best(features.flatten(0, 1))[0].view(features.shape[:2])

    def _features_afresh(self, z: Tensor, gamma: float, mode: SelfConditioning) -> Tensor:
        """Self-conditioned on a first pass at the same point, so the field depends on z and gamma alone."""
        gammas, estimate = z.new_full((len(z),), gamma), torch.zeros_like(z)
        if self.self_conditioned and mode != "off":
            with torch.set_grad_enabled(torch.is_grad_enabled() and mode == "attached"):
                estimate = self.tokens.mean_embedding(self.network(z, estimate, gammas))
        return self.network(z, estimate, gammas)

    def _noised(self, ids: Tensor, noise: Tensor, gamma: float) -> Tensor:
        return noised(F.embedding(ids, self.tokens.table), noise, noise.new_full((len(ids),), gamma))

    @torch.no_grad()
    def token_losses(self, ids: Tensor, noise: Tensor, gamma: float, mode: SelfConditioning) -> Tensor:
        """The cross-entropy [B, L] of `ids` given their embeddings at this noise level."""
        features = self._features_afresh(self._noised(ids, noise, gamma), gamma, mode)
        return self.tokens.layer.cross_entropy(features.flatten(0, 1), ids.flatten())[1].view_as(ids)

    def bound(
        self,
        ids: Tensor,
        is_counted: Tensor,
        next_noise: Callable[[], Tensor],
        start_gamma: float,
        gammas: Sequence[float],
        solver: Solver,
        mode: SelfConditioning,
    ) -> Bound:
        """`next_noise` gives the start's noise and then each probe, all [B, L, H]. `gammas` rise."""
        noise = next_noise()
        reconstruction = (self.token_losses(ids, noise, start_gamma, mode) * is_counted).sum(
            1, dtype=torch.float64
        )

        def predict(z: Tensor, gamma: float) -> Tensor:
            return self.tokens.mean_embedding(self._features_afresh(z, gamma, mode))

        start = self._noised(ids, noise, start_gamma) / sigma_of(start_gamma)
        return Bound(reconstruction, *ode_terms(predict, start, gammas, solver, next_noise, is_counted))
