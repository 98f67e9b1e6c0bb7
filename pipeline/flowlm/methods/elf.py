"""The ELF objective with SCCFG, and optionally REPA and REG, in its cheapest exact form.

The paper's step runs two extra passes on every row. The second has the gradient pass's inputs, so it is
that pass, detached; the first matters only on self-conditioned rows. docs/method.md has the equations.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from flowlm.compilation import fusable
from flowlm.data.batches import Batch, Step
from flowlm.data.tokens import TokenRows
from flowlm.devices import upload
from flowlm.diffusion.path import interpolate
from flowlm.methods.alignment import RegConfig, RepaConfig, RepaProjector
from flowlm.methods.elastic import Elastic
from flowlm.methods.elf_draws import ElfDraws, ElfObjective, deal_kinds, draw_elf
from flowlm.methods.features import TeacherLayout
from flowlm.methods.interface import Method, Term
from flowlm.models.elf import ElfNetwork, Latents, TokenHead
from flowlm.models.flops import elf_pass_flops, linear_flops
from flowlm.models.layers import Block
from flowlm.randomness import derive_rng

_noised = fusable()(interpolate)


@fusable()
def _guided_error(
    prediction: Tensor, clean: Tensor, self_cond: Tensor, guidance: Tensor, weight: Tensor
) -> Tensor:
    """The sum of weight x mean((xhat - x*)^2), where SCCFG's x* = x + (1 - 1/w) (sg(xhat) - x0)."""
    target = torch.addcmul(clean, guidance, prediction.detach() - self_cond)
    return ((prediction - target).square().mean(-1) * weight).sum()


class ElfMethod(Method):
    gathered_whole = (Block, TokenHead)

    def __init__(
        self,
        network: ElfNetwork,
        objective: ElfObjective,
        repa: RepaConfig,
        reg: RegConfig,
        teacher_width: int | None,
        planned_steps: int,
        elastic: Elastic | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.objective, self.repa_config, self.reg_config = objective, repa, reg
        self.planned_steps, self.elastic, self.has_varying_rows = planned_steps, elastic, elastic is not None
        self.repa = None
        if repa.enabled and teacher_width:
            self.repa = RepaProjector(repa, network.shape.width, teacher_width)

    def _is_aligned(self, rows: TokenRows, step: Step) -> np.ndarray:
        """Where REPA is scored: REG's slot, if there is one, then the canvas."""
        slot = np.ones((len(rows), int(self.reg_config.enabled)), dtype=bool)
        is_on = self.repa_config.is_on(step.number, self.planned_steps)
        return np.hstack([slot, rows.is_response_content]) & is_on

    def _is_scored(self, rows: TokenRows) -> np.ndarray:
        return ~rows.is_prompt & (self.objective.score_tail | rows.is_valid) & rows.is_on_canvas

    def augment(self, step: Step) -> Step:
        rows, drop_prob = step.rows, self.objective.label_drop_prob * self.training
        drops = derive_rng(step.seed, "label drop", step.number).random(len(rows)) < drop_prob
        rows = replace(rows, drops_prompt=drops)
        if self.elastic is None:
            return replace(step, rows=rows)
        canvases = self.elastic.draw_canvases(rows, derive_rng(step.seed, "canvas", step.number))
        # Sorted before kinds are dealt, so that each canvas gets its share of each kind.
        order = np.argsort(canvases, kind="stable")
        return replace(step, row_ids=step.row_ids[order], rows=replace(rows, canvases=canvases)[order])

    def terms(self, step: Step) -> dict[str, Term]:
        is_decoder, _ = deal_kinds(self.objective, step)
        scored = self._is_scored(step.rows).sum(1)
        # One denominator for both kinds of row. It is the full canvas's, so that on a shorter one each token
        # of a response weighs as much against REPA and REG as it does in the paper.
        per_position = 1 / self._is_scored(replace(step.rows, canvases=None)).sum()
        terms = {
            "flow": Term(per_position, scored[~is_decoder].sum()),
            "ce": Term(per_position, scored[is_decoder].sum()),
        }
        if self.reg_config.enabled:
            expected_denoisers = len(step.rows) * (1 - self.objective.decoder_prob)
            terms["reg"] = Term(self.reg_config.weight / expected_denoisers, (~is_decoder).sum())
        if self.repa is not None:
            aligned = self._is_aligned(step.rows, step).sum()
            terms["repa"] = Term(self.repa_config.weight / max(aligned, 1), aligned)
        return terms

    def flops(self, step: Step) -> float:
        is_decoder, is_guided = deal_kinds(self.objective, step)
        forward, backward = elf_pass_flops(self.network.shape, step.rows.canvas_len)
        heads = linear_flops(self.network.token_head) * self._is_scored(step.rows)[is_decoder].sum()
        if self.repa is not None:
            heads += linear_flops(self.repa) * self._is_aligned(step.rows, step).sum()
        return float((forward + backward + is_guided * forward).sum() + 3 * heads)

    def draw(self, batch: Batch) -> ElfDraws:
        return draw_elf(self.objective, batch, self.network.shape.latent_width, self.network.shape.reg_width)

    def forward(self, batch: Batch, draws: ElfDraws) -> dict[str, Tensor]:
        rows, network = batch.rows, self.network
        is_decoder, is_prompt, is_scored = draws.is_decoder[:, None], rows.is_prompt, self._is_scored(rows)

        def floats(values: np.ndarray) -> Tensor:
            return upload(values.astype(np.float32), batch.device)

        def where(mask: np.ndarray) -> tuple[Tensor, ...]:
            return upload(np.stack(np.nonzero(mask)), batch.device).unbind()

        is_reg_target = TeacherLayout(self.repa is not None, self.reg_config.enabled).is_reg_target(rows)
        clean = Latents(
            batch.features["encoder"].unflatten(0, rows.ids.shape),
            batch.features["teacher"][where(is_reg_target)] if self.reg_config.enabled else None,
        )

        if self.objective.label_drop_prob:
            clean = Latents(clean.text * floats(~rows.is_dropped_prompt[..., None]), clean.reg)

        # Decoder rows are noised position by position, the prompt too. Denoiser rows keep a clean prompt.
        noise_scale = floats(
            np.where(is_decoder, self.objective.decoder_noise_scale, self.objective.path.noise_scale)
        )
        signal = np.where(is_decoder, draws.decoder_lambda, draws.t[:, None])
        is_given = is_prompt & ~is_decoder
        signal[:, :-1][is_given] = 1
        text_signal, reg_signal = floats(signal[:, :-1, None]), floats(signal[:, -1:])
        noisy = Latents(_noised(clean.text, draws.noise.text, text_signal, noise_scale[..., None]), None)
        self_cond = Latents(clean.text * floats(is_given[..., None]), None)
        if clean.reg is not None and draws.noise.reg is not None:
            noisy = Latents(noisy.text, interpolate(clean.reg, draws.noise.reg, reg_signal, noise_scale))
            self_cond = Latents(self_cond.text, torch.zeros_like(clean.reg))
        conditions = floats(np.where(draws.is_decoder, 1, draws.t)), floats(draws.w), floats(draws.is_decoder)

        with torch.no_grad():
            (guided,) = where(draws.is_guided)
            unguided = self_cond.rows(guided)
            first = network.predict(network(noisy.rows(guided), unguided, *(c[guided] for c in conditions)))
            keeps_prompt = upload(is_prompt[draws.is_guided, :, None], batch.device)
            self_cond.text[guided] = torch.where(keeps_prompt, unguided.text, first.text)
            if self_cond.reg is not None and first.reg is not None:
                self_cond.reg[guided] = first.reg

        tap = self.repa_config.depth if self.repa is not None else None
        hidden = network(noisy, self_cond, *conditions, tap=tap)
        prediction = network.predict(hidden)

        guidance = floats((draws.is_guided * (1 - 1 / draws.w))[:, None])
        velocity_weight = ~draws.is_decoder / self.objective.path.remaining(draws.t) ** 2
        text_weight = floats(velocity_weight[:, None] * is_scored)
        is_decoded = is_decoder & is_scored
        decoded_ids = upload(rows.ids[is_decoded], batch.device)
        sums = {
            "flow": _guided_error(
                prediction.text, clean.text, self_cond.text, guidance[..., None], text_weight
            ),
            "ce": network.token_head(hidden.last.text[where(is_decoded)], decoded_ids, network.precision),
        }
        if prediction.reg is not None and clean.reg is not None and self_cond.reg is not None:
            sums["reg"] = _guided_error(
                prediction.reg, clean.reg, self_cond.reg, guidance, floats(velocity_weight)
            )
        if self.repa is not None:
            is_on = self.repa_config.is_on(batch.step.number, self.planned_steps)
            student = hidden.tapped[where(self._is_aligned(rows, batch.step))]
            teacher = batch.features["teacher"][where(~is_reg_target & is_on)]
            sums["repa"] = self.repa(student, teacher, network.precision)
        return sums
