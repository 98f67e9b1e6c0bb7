"""Text from a trained LangFlow model."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from flowlm.devices import Precision, round_linears_once, upload
from flowlm.diffusion.gamma import ScheduleKind
from flowlm.diffusion.samplers import Point
from flowlm.methods.generator import Generator, ModelSpec, PromptBatch
from flowlm.methods.langflow_sampling import LangFlowSampler, LangFlowSamplerConfig
from flowlm.models.fitting import with_weights
from flowlm.models.langflow import LangFlowNetwork, LangFlowShape


class LangFlowSpec(ModelSpec):
    method: Literal["langflow"] = "langflow"
    sampler: LangFlowSamplerConfig
    shape: LangFlowShape
    schedule: ScheduleKind
    self_conditioned: bool

    def open(
        self,
        folder: Path,
        weights: Mapping[str, Tensor],
        device: torch.device,
        precision: Precision,
        compile: bool,
    ) -> "LangFlowGenerator":
        return LangFlowGenerator(self, folder, weights, device, precision, compile)

    def facts(self) -> dict[str, str]:
        return {
            "Method": "LangFlow",
            "Network": f"{self.shape.depth} blocks of width {self.shape.width}",
            "Self-conditioning": "yes" if self.self_conditioned else "no",
            "Schedule": self.schedule,
        }

    def meaning_of_weights(self) -> dict[str, Any]:
        return {"model": self.shape.model_dump(exclude={"dropout"}), "eos_id": self.text.eos_id}


class LangFlowGenerator(Generator[LangFlowSpec, LangFlowSamplerConfig]):
    LEVEL = "gamma"

    def __init__(
        self,
        spec: LangFlowSpec,
        folder: Path,
        weights: Mapping[str, Tensor],
        device: torch.device,
        precision: Precision,
        compile: bool,
    ) -> None:
        super().__init__(spec, folder, device, precision, compile)
        network = with_weights(lambda: LangFlowNetwork(spec.shape, precision), weights).to(device)
        round_linears_once(network.blocks, precision)
        self.sampler = LangFlowSampler(network, spec.schedule, spec.self_conditioned, self._graphed)

    def _prompt_latents(self, prompts: Sequence[Sequence[int]], longest: int) -> Tensor:
        ids = np.array([[*prompt, *[0] * (longest - len(prompt))] for prompt in prompts], dtype=np.int64)
        return self.sampler.tokens.table[upload(ids, self.device)]

    def _points(self, batch: PromptBatch, config: LangFlowSamplerConfig, seed: int) -> Iterator[Point]:
        canvas = self.spec.canvas
        noise = self.noise_source(batch, seed)("noise", canvas * self.spec.shape.width).unflatten(
            1, (canvas, -1)
        )
        return self.sampler.walk(batch.prompts, noise, self.sampler.grid(config.nfe), config.temperature)

    def _guess(self, batch: PromptBatch, point: Point, config: LangFlowSamplerConfig) -> Tensor:
        return self.sampler.best_tokens(self.sampler.read_out(point, point.level))

    def _finish(self, batch: PromptBatch, last: Point, config: LangFlowSamplerConfig) -> Tensor:
        return self.sampler.best_tokens(self.sampler.read_out(last, self.sampler.grid(config.nfe)[-1]))
