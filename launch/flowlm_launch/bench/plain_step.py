"""The papers' training step, done plainly from our own modules: the baseline for speed, the oracle for tests.

Live encoder and teacher, two no-gradient passes and one gradient pass on every row, logits everywhere.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flowlm.data.tokens import TokenRows
from flowlm.devices import autocast
from flowlm.methods.elf import ElfMethod
from flowlm.methods.elf_draws import ElfDraws
from flowlm.methods.features import standardize
from flowlm.models.elf import Latents
from flowlm.models.frozen import FrozenModel


@dataclass
class PlainStep:
    method: ElfMethod
    encoder: FrozenModel
    encoder_layer: int
    teacher: FrozenModel | None

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.as_tensor(array, device=self.encoder.device)
        return tensor.float() if tensor.is_floating_point() else tensor

    def _teacher_targets(self, rows: TokenRows) -> tuple[Tensor | None, Tensor | None]:
        """REG's target, and REPA's at REG's slot and every canvas position."""
        if self.teacher is None:
            return None, None
        repa, reg = self.method.repa_config, self.method.reg_config
        content = [self._tensor(ids[keep]) for ids, keep in zip(rows.ids, rows.is_content, strict=True)]
        states = self.teacher(torch.nn.utils.rnn.pad_sequence(content, batch_first=True))

        def last(layer: int) -> Tensor:
            return standardize(
                torch.stack([states[layer][row, len(ids) - 1] for row, ids in enumerate(content)])
            )

        repa_target = None
        if repa.enabled:
            aligned = states[repa.teacher_layer]
            repa_target = aligned.new_zeros(*rows.ids.shape, aligned.shape[-1])
            for row, ids in enumerate(content):
                repa_target[row, self._tensor(rows.is_content[row])] = aligned[row, : len(ids)]
            if reg.enabled:
                repa_target = torch.cat([last(repa.teacher_layer)[:, None], repa_target], dim=1)
        return last(reg.teacher_layer) if reg.enabled else None, repa_target

    def losses(self, rows: TokenRows, draws: ElfDraws) -> dict[str, Tensor]:
        """Each term normalised over these rows, and their weighted "total"."""
        method, network, objective = self.method, self.method.network, self.method.objective
        ids, is_prompt = self._tensor(rows.ids), self._tensor(rows.is_prompt)
        t, w, lambdas = self._tensor(draws.t), self._tensor(draws.w), self._tensor(draws.decoder_lambda)
        is_decoder, is_guided = self._tensor(draws.is_decoder), self._tensor(draws.is_guided)
        x = standardize(self.encoder(ids, self._tensor(rows.is_valid))[self.encoder_layer])
        r, repa_target = self._teacher_targets(rows)

        # Text is [B, S, D] and REG [B, 1, T], so that the same lines serve both.
        clean, noise, shares, given = [x], [draws.noise.text], [lambdas[:, :-1, None]], [is_prompt[..., None]]
        if r is not None and draws.noise.reg is not None:
            clean.append(r[:, None])
            noise.append(draws.noise.reg[:, None])
            shares.append(lambdas[:, -1:, None])
            given.append(torch.zeros_like(is_prompt[:, :1, None]))
        parts = range(len(clean))

        def call(z: list[Tensor], estimate: list[Tensor], times: Tensor, decoding: Tensor) -> tuple:
            inputs = [Latents(each[0], each[1][:, 0] if len(each) > 1 else None) for each in (z, estimate)]
            hidden = network(*inputs, times, w, decoding.float(), tap=method.repa_config.depth)
            text, reg = network.predict(hidden)
            return [text] if reg is None else [text, reg[:, None]], hidden

        tt, decoder_row, guided_row = t[:, None, None], is_decoder[:, None, None], is_guided[:, None, None]
        c = (1 - tt).clamp(min=objective.path.min_remaining)
        z = [tt * clean[i] + (1 - tt) * objective.path.noise_scale * noise[i] for i in parts]
        z = [torch.where(given[i], clean[i], z[i]) for i in parts]
        unconditioned = [clean[i] * given[i] for i in parts]
        with torch.no_grad():
            first, _ = call(z, unconditioned, t, torch.zeros_like(t))
            first = [torch.where(given[i], clean[i], first[i]) for i in parts]
            second, _ = call(z, first, t, torch.zeros_like(t))
            guidance = guided_row * (1 - 1 / w[:, None, None])
            targets = [
                (clean[i] - z[i]) / c + guidance * ((second[i] - z[i]) / c - (first[i] - z[i]) / c)
                for i in parts
            ]

        corrupted = [
            shares[i] * clean[i] + (1 - shares[i]) * objective.decoder_noise_scale * noise[i] for i in parts
        ]
        inputs = [torch.where(decoder_row, corrupted[i], z[i]) for i in parts]
        estimates = [torch.where(guided_row, first[i], unconditioned[i]) * ~decoder_row for i in parts]
        predictions, hidden = call(inputs, estimates, torch.where(is_decoder, 1.0, t), is_decoder)
        errors = [((predictions[i] - z[i]) / c - targets[i]).square().mean(-1) for i in parts]

        head = network.token_head
        logits = head.out(head.features(hidden.last.text))
        classes = head.class_of_token[ids].clamp(min=0)  # a restricted head lacks some prompt tokens
        ce = F.cross_entropy(logits.flatten(0, 1), classes.flatten(), reduction="none").view_as(ids)
        losses = {
            "text": (torch.where(is_decoder[:, None], ce, errors[0]) * ~is_prompt).sum() / (~is_prompt).sum()
        }
        losses["total"] = losses["text"]
        if r is not None:
            losses["reg"] = (errors[1][:, 0] * ~is_decoder).sum() / (len(rows) * (1 - objective.decoder_prob))
            losses["total"] = losses["total"] + method.reg_config.weight * losses["reg"]
        if method.repa is not None and repa_target is not None:
            with autocast(ids.device, network.precision):
                projected = method.repa.layers(hidden.tapped)
            scored = F.pad(self._tensor(rows.is_response_content), (len(clean) - 1, 0), value=True)
            distance = (1 - F.cosine_similarity(projected.float(), repa_target, dim=-1)).clamp(min=0)
            losses["repa"] = (distance * scored).sum() / scored.sum()
            losses["total"] = losses["total"] + method.repa_config.weight * losses["repa"]
        return losses
