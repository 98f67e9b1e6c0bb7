"""Text from a trained ELF model."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from flowlm.config import Section
from flowlm.data.tokens import TokenRows, Vocabulary
from flowlm.devices import Precision, round_linears_once
from flowlm.diffusion.path import FlowPath
from flowlm.diffusion.samplers import Point
from flowlm.digests import fingerprint
from flowlm.errors import FlowlmError
from flowlm.methods.elastic import CanvasLadder
from flowlm.methods.elf_sampling import ElfSampler, SamplerConfig
from flowlm.methods.features import EncoderFeature
from flowlm.methods.generator import Generator, ModelSpec, PromptBatch
from flowlm.methods.prompting import Generation
from flowlm.models.elf import ElfNetwork, ElfShape
from flowlm.models.fitting import with_weights
from flowlm.pretrained import Pretrained

BUNDLED_ENCODER = "encoder"


class EncoderSpec(Section):
    model: str  # a Hub id, or BUNDLED_ENCODER: a folder inside the model's
    commit: str | None
    layer: int | None
    latent_std: float


class ElfSpec(ModelSpec):
    method: Literal["elf"] = "elf"
    sampler: SamplerConfig
    shape: ElfShape
    path: FlowPath
    encoder: EncoderSpec
    ladder: CanvasLadder | None = None  # None: a fixed canvas

    def open(
        self,
        folder: Path,
        weights: Mapping[str, Tensor],
        device: torch.device,
        precision: Precision,
        compile: bool,
    ) -> "ElfGenerator":
        return ElfGenerator(self, folder, weights, device, precision, compile)

    def facts(self) -> dict[str, str]:
        shape, encoder = self.shape, self.encoder
        emitted = len(shape.head_tokens or range(shape.vocabulary))
        where = f"`{encoder.model}` at `{encoder.commit}`" if encoder.commit else "in the folder `encoder`"
        return {
            "Method": "ELF-REG" if shape.reg_width else "ELF",
            "Network": f"{shape.depth} blocks of width {shape.width}",
            "Frozen encoder": where + (f", layer {encoder.layer}" if encoder.layer else ""),
            "Token head": f"{emitted:,} of {shape.vocabulary:,} tokens",
            **({"Elastic canvases": ", ".join(map(str, self.ladder.canvases))} if self.ladder else {}),
            "Default guidance": f"{self.sampler.guidance:g}",
        }

    def meaning_of_weights(self) -> dict[str, Any]:
        shape = self.shape.model_dump() | {"head_tokens": fingerprint(self.shape.head_tokens)}
        encoder = self.encoder.model_dump(include={"layer", "latent_std"})
        return {"model": shape, "encoder": encoder, "eos_id": self.text.eos_id}


class ElfGenerator(Generator[ElfSpec, SamplerConfig]):
    LEVEL = "t"

    def __init__(
        self,
        spec: ElfSpec,
        folder: Path,
        weights: Mapping[str, Tensor],
        device: torch.device,
        precision: Precision,
        compile: bool,
    ) -> None:
        super().__init__(spec, folder, device, precision, compile)
        encoder = spec.encoder
        source = Pretrained(
            encoder.model if encoder.commit else str(folder / BUNDLED_ENCODER), encoder.commit
        )
        self._encoder = EncoderFeature(source, encoder.layer, encoder.latent_std, precision, device)
        network = with_weights(lambda: ElfNetwork(spec.shape, precision), weights).to(device)
        round_linears_once(network.blocks, precision)
        # Rows part ways by canvas, so an elastic model's batches have too many sizes to capture.
        self._has_varying_rows = spec.ladder is not None
        self.sampler = ElfSampler(network, spec.path, spec.canvas, self._graphed and spec.ladder is None)

    def latents(self, sequences: Sequence[Sequence[int]], prompt_len: Sequence[int], length: int) -> Tensor:
        """The encoder's clean latents [B, length, D]."""
        vocabulary = Vocabulary(self.spec.shape.vocabulary, self.spec.text.eos_id, [])
        rows = TokenRows.pad(sequences, prompt_len, length, vocabulary)
        with self.running():
            return self._encoder(rows).unflatten(0, rows.ids.shape)

    def _prompt_latents(self, prompts: Sequence[Sequence[int]], longest: int) -> Tensor:
        if not longest:
            return torch.zeros(len(prompts), 0, self.spec.shape.latent_width, device=self.device)
        if self.spec.text.rows != "pairs":
            raise FlowlmError("this ELF model was trained without prompts; give it an empty one")
        return self.latents(prompts, [len(prompt) for prompt in prompts], longest)

    def _first_canvases(self, batch: PromptBatch, config: SamplerConfig) -> np.ndarray:
        ladder = self.spec.ladder
        if fault := config.canvas_fault(self.spec.canvas, ladder is not None):
            raise FlowlmError(fault)
        if ladder is not None and config.canvas is None:
            return ladder.at(ladder.first_rung(batch.lengths))
        canvas = config.canvas or self.spec.canvas
        if batch.lengths.max() >= canvas:
            raise FlowlmError(
                f"a prompt of {batch.lengths.max()} tokens leaves no room on a canvas of {canvas}"
            )
        return np.full(len(batch.lengths), canvas)

    def _canvas(self, batch: PromptBatch, config: SamplerConfig) -> int:
        return int(self._first_canvases(batch, config).max())

    def _sampler(self, batch: PromptBatch, config: SamplerConfig) -> ElfSampler:
        canvas = self._canvas(batch, config)
        return (
            self.sampler
            if canvas == self.spec.canvas
            else ElfSampler(self.sampler.network, self.spec.path, canvas)
        )

    def _points(self, batch: PromptBatch, config: SamplerConfig, seed: int) -> Iterator[Point]:
        times = config.times(self.spec.path, seed)
        return self._sampler(batch, config).walk(batch.prompts, config, times, self.noise_source(batch, seed))

    def _guess(self, batch: PromptBatch, point: Point, config: SamplerConfig) -> Tensor:
        return self._sampler(batch, config).decode(point.prediction, config.guidance)[0]

    def _finish(self, batch: PromptBatch, last: Point, config: SamplerConfig) -> Tensor:
        sampler = self._sampler(batch, config)
        return sampler.decode(sampler.endpoint(last, config), config.guidance)[0]

    def sample(self, batch: PromptBatch, config: SamplerConfig, seed: int) -> list[Generation]:
        """The shortest canvas first, so that its retries join the rows that start on the next."""
        ladder, pending = self.spec.ladder, self._first_canvases(batch, config)
        made = [Generation("", [], False)] * len(pending)
        while pending.any():
            canvas = int(pending[pending > 0].min())
            index = np.flatnonzero(pending == canvas)
            attempts = super().sample(batch.rows(index), config.model_copy(update={"canvas": canvas}), seed)
            longer = [each for each in ladder.canvases if each > canvas] if ladder and config.retry else []
            for row, attempt in zip(index, attempts, strict=True):
                calls, positions = made[row].calls + attempt.calls, made[row].positions + attempt.positions
                made[row] = attempt._replace(calls=calls, positions=positions)
                pending[row] = longer[0] if longer and not attempt.ended else 0
        return made
