"""The random numbers of an ELF training step."""

from dataclasses import dataclass

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from flowlm.config import Section
from flowlm.data.batches import Batch, Step
from flowlm.devices import normal_rows
from flowlm.diffusion.path import FlowPath, logit_normal
from flowlm.methods.dealing import every_nth
from flowlm.models.elf import Latents
from flowlm.randomness import derive_rng, derive_seed


class ElfObjective(Section):
    path: FlowPath = FlowPath()
    decoder_prob: float = Field(default=0.2, gt=0, lt=1)
    decoder_mean: float = 0.8  # of logit(lambda)
    decoder_std: NonNegativeFloat = 0.8
    decoder_noise_scale: NonNegativeFloat = 1.0
    self_cond_prob: float = Field(default=0.5, ge=0, le=1)
    guidance_min: PositiveFloat = 0.5
    guidance_max: PositiveFloat = 5.0
    label_drop_prob: float = Field(default=0.0, ge=0, lt=1)  # of training a row without its prompt, for CFG
    score_tail: bool = True  # whether the padding after a row's EOS is in the loss


@dataclass(frozen=True)
class ElfDraws:
    """All but the noise stays on the host, so that choosing rows never waits for the device."""

    is_decoder: np.ndarray  # [B]
    is_guided: np.ndarray  # [B], denoiser rows with self-conditioning
    t: np.ndarray  # [B], for denoiser rows
    w: np.ndarray  # [B]
    decoder_lambda: np.ndarray  # [B, S + 1], for decoder rows: the clean share at each position, then REG's
    noise: Latents  # unit normal


def deal_kinds(objective: ElfObjective, step: Step) -> tuple[np.ndarray, np.ndarray]:
    """is_decoder and is_guided for the whole step."""
    decoder_phase, guided_phase = derive_rng(step.seed, "kinds", step.number).random(2)
    is_decoder = every_nth(np.arange(len(step.rows)), objective.decoder_prob, decoder_phase)
    is_guided = every_nth(np.cumsum(~is_decoder), objective.self_cond_prob, guided_phase)
    return is_decoder, is_guided & ~is_decoder


def draw_elf(objective: ElfObjective, batch: Batch, latent_width: int, reg_width: int | None) -> ElfDraws:
    step, here = batch.step, batch.positions
    rows, canvas = len(step.rows), int(step.rows.canvas_len[here[0]])
    is_decoder, is_guided = deal_kinds(objective, step)
    t = objective.path.draw_times(derive_rng(step.seed, "t", step.number), rows)
    low, high = np.log1p([objective.guidance_min, objective.guidance_max])  # 1 + w is log-uniform
    w = np.expm1(derive_rng(step.seed, "w", step.number).uniform(low, high, rows))

    decoder_lambda = np.ones((len(here), canvas + 1))
    for row in np.flatnonzero(is_decoder[here]):
        normal = derive_rng(step.seed, "lambda", step.number, here[row]).standard_normal(canvas + 1)
        decoder_lambda[row] = logit_normal(normal, objective.decoder_mean, objective.decoder_std)

    def noise(name: str, size: int) -> Tensor:
        return normal_rows([derive_seed(step.seed, name, step.number, at) for at in here], size, batch.device)

    text_noise = noise("noise", canvas * latent_width).unflatten(1, (canvas, latent_width))
    unit_noise = Latents(text_noise, noise("reg", reg_width) if reg_width else None)
    return ElfDraws(is_decoder[here], is_guided[here], t[here], w[here], decoder_lambda, unit_noise)
