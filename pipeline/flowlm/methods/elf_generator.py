"""Text from a trained ELF model."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from flowlm.config import Section
from flowlm.data.tokens import TokenRows, Vocabulary
from flowlm.devices import Precision, round_linears_once
from flowlm.diffusion.path import FlowPath
from flowlm.diffusion.samplers import Point
from flowlm.digests import fingerprint
from flowlm.errors import FlowlmError
from flowlm.methods.elf_sampling import ElfSampler, SamplerConfig
from flowlm.methods.features import EncoderFeature
from flowlm.methods.generator import Generator, ModelSpec, PromptBatch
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
        where = f"`{encoder.model}` at `{encoder.commit}`" if encoder.commit else "in the folder `encoder`"
        return {
            "Method": "ELF-REG" if shape.reg_width else "ELF",
            "Network": f"{shape.depth} blocks of width {shape.width}",
            "Frozen encoder": where + (f", layer {encoder.layer}" if encoder.layer else ""),
            "Token head": f"{len(shape.head_tokens or range(shape.vocabulary)):,} of {shape.vocabulary:,} tokens",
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
        self.sampler = ElfSampler(network, spec.path, spec.canvas, self._graphed)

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

    def _points(self, batch: PromptBatch, config: SamplerConfig, seed: int) -> Iterator[Point]:
        times = config.times(self.spec.path, seed)
        return self.sampler.walk(batch.prompts, config, times, self.noise_source(batch, seed))

    def _guess(self, point: Point, config: SamplerConfig) -> Tensor:
        return self.sampler.decode(point.prediction, config.guidance)[0]

    def _finish(self, last: Point, config: SamplerConfig) -> Tensor:
        return self.sampler.decode(self.sampler.endpoint(last, config), config.guidance)[0]
