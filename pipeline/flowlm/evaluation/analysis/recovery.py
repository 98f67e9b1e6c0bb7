"""Recovery: a gold response is encoded, corrupted, denoised once and decoded."""

from collections.abc import Sequence
from typing import Any

import torch

from flowlm.diffusion.path import interpolate
from flowlm.methods.elf_generator import ElfGenerator, PromptBatch


class Recovery:
    """A batch's gold rows (prompt, response, EOS), encoded once for all seeds and noise levels."""

    def __init__(self, generator: ElfGenerator, batch: PromptBatch, rows: Sequence[list[int]]) -> None:
        self._generator, self._batch, self._rows = generator, batch, rows
        self._clean = generator.latents(rows, batch.lengths.tolist(), generator.spec.canvas).flatten(1)

    def attempt(self, times: Sequence[float], guidance: float, seed: int) -> list[dict[str, Any]]:
        """A record for each problem, with lists over `times`.

        The state has no REG: its clean value would need the teacher, which a trained model does not carry.
        """
        generator, batch, sampler = self._generator, self._batch, self._generator.sampler
        noise = generator.noise_source(batch, seed)("recovery", self._clean.shape[1])
        records: list[dict[str, Any]] = [{"response": [], "tokens_right": []} for _ in self._rows]
        with generator.running():
            no_estimate = sampler.pin(torch.zeros_like(noise), batch.prompts)
            for t in times:
                noisy = interpolate(self._clean, noise, t, generator.spec.path.noise_scale)
                prediction = sampler.denoise(sampler.pin(noisy, batch.prompts), no_estimate, t, guidance)
                canvases = sampler.decode(sampler.pin(prediction, batch.prompts), guidance)[0].cpu()
                for row, made in enumerate(generator.read(batch, canvases)):
                    gold, start = self._rows[row], batch.lengths[row]
                    right = canvases[row, start : len(gold)] == torch.tensor(gold[start:])
                    records[row]["response"].append(made.text)
                    records[row]["tokens_right"].append(int(right.sum()) / len(right))
        return records
