"""The LangFlow objective: cross-entropy of tokens given their noised embeddings, and a fitted schedule."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat
from torch import Tensor

from flowlm.config import Section
from flowlm.data.batches import Batch, Step
from flowlm.devices import normal_rows, upload
from flowlm.diffusion.gamma import ScheduleKind, gumbel_curve, levels_at, noised
from flowlm.methods.dealing import every_nth
from flowlm.methods.interface import Method, Term
from flowlm.models.flops import langflow_pass_flops
from flowlm.models.langflow import DitBlock, LangFlowNetwork, Tokens
from flowlm.randomness import derive_rng, derive_seed


class LangFlowObjective(Section):
    self_cond_prob: float = Field(default=0.25, ge=0, le=1)
    bias_ramp_steps: NonNegativeInt = 5000
    schedule: ScheduleKind = "gumbel"
    # Where the fitted curve starts.
    gumbel_location: float = Field(default=4.723, gt=-20, lt=20)
    gumbel_scale: float = Field(default=0.852, gt=0, lt=5)
    gumbel_entropy: PositiveFloat = 7.02


@dataclass(frozen=True)
class LangFlowDraws:
    quantile: np.ndarray  # [B], of the schedule
    is_self_conditioned: np.ndarray  # [B]
    noise: Tensor  # [B, L, H], unit normal


class LangFlowMethod(Method):
    """In eval mode the bias is whole, every row is self-conditioned, and a variational bound is added."""

    gathered_whole = (DitBlock,)

    def __init__(self, network: LangFlowNetwork, objective: LangFlowObjective) -> None:
        super().__init__()
        self.network, self.objective = network, objective
        start = [objective.gumbel_location, objective.gumbel_scale, objective.gumbel_entropy]
        with torch.no_grad():
            network.gumbel.values.copy_(torch.tensor(start))

    def _is_self_conditioned(self, step: Step) -> np.ndarray:
        share = self.objective.self_cond_prob
        phase = derive_rng(step.seed, "kinds", step.number).random()
        return every_nth(np.arange(len(step.rows)), share if self.training else float(share > 0), phase)

    def terms(self, step: Step) -> dict[str, Term]:
        rows, tokens = len(step.rows), step.rows.ids.size
        terms = {"ce": Term(1 / tokens, tokens), "schedule": Term(1 / rows, rows)}
        return terms if self.training else {**terms, "bound": Term(0, tokens)}

    def flops(self, step: Step) -> float:
        rows, canvas = step.rows.ids.shape
        estimate, trained = langflow_pass_flops(self.network.shape, canvas)
        return float(rows * trained + self._is_self_conditioned(step).sum() * estimate)

    def draw(self, batch: Batch) -> LangFlowDraws:
        step, here = batch.step, batch.positions
        rows, canvas = step.rows.ids.shape
        # One stratum for each row of the whole step, whichever rank has the row.
        quantile = (np.arange(rows) + derive_rng(step.seed, "gamma", step.number).random(rows)) / rows
        seeds = [derive_seed(step.seed, "noise", step.number, at) for at in here]
        noise = normal_rows(seeds, canvas * self.network.shape.width, batch.device).unflatten(1, (canvas, -1))
        if self.training and self.network.shape.dropout:
            torch.manual_seed(derive_seed(step.seed, "dropout", step.number, here[0]))
        return LangFlowDraws(quantile[here], self._is_self_conditioned(step)[here], noise)

    def _features(self, tokens: Tokens, z: Tensor, gamma: Tensor, conditioned: Tensor, ramp: float) -> Tensor:
        estimate = torch.zeros_like(z)
        with torch.no_grad():
            first = self.network(z[conditioned], estimate[conditioned], gamma[conditioned], ramp)
            estimate[conditioned] = tokens.mean_embedding(first)
        return self.network(z, estimate, gamma, ramp)

    def forward(self, batch: Batch, draws: LangFlowDraws) -> dict[str, Tensor]:
        ramp_steps = self.objective.bias_ramp_steps
        ramp = min(1.0, batch.step.number / ramp_steps) if self.training and ramp_steps else 1.0
        ids = upload(batch.rows.ids, batch.device)
        conditioned = upload(np.flatnonzero(draws.is_self_conditioned), batch.device)
        tokens, gumbel = self.network.tokens(), self.network.gumbel()
        gamma, density = levels_at(self.objective.schedule, upload(draws.quantile, batch.device), gumbel)

        clean = F.embedding(ids, tokens.table)  # not detached: the embeddings learn through z too
        features = self._features(tokens, noised(clean, draws.noise, gamma), gamma, conditioned, ramp)
        total, losses = tokens.layer.cross_entropy(features.flatten(0, 1), ids.flatten())
        misfit = gumbel_curve(gamma, gumbel) - losses.view_as(ids).mean(1)
        sums = {"ce": total, "schedule": misfit.square().sum()}
        if self.training:
            return sums

        # Reconstruction at the lowest gamma + the diffusion term, by importance sampling + the prior.
        ends = upload(np.array([0.0, 1.0]), batch.device)
        lowest, highest = levels_at(self.objective.schedule, ends, gumbel).gamma
        lowest = lowest.expand_as(gamma)
        near_clean = self._features(tokens, noised(clean, draws.noise, lowest), lowest, conditioned, 1.0)
        reconstruction, _ = tokens.layer.cross_entropy(near_clean.flatten(0, 1), ids.flatten())
        errors = (tokens.mean_embedding(features) - clean).square().sum((1, 2))
        diffusion = (errors * torch.exp(-gamma) / density).sum() / 2
        return {**sums, "bound": reconstruction + diffusion + torch.exp(-highest) * clean.square().sum() / 2}
