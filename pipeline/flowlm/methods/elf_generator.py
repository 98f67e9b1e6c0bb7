"""A trained ELF model as text in, text out: what `flowlm.load` returns."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

import numpy as np
import torch
from torch import Tensor

from flowlm.compilation import compiled
from flowlm.config import Section, build
from flowlm.data.tokens import TokenRows, Vocabulary
from flowlm.devices import Precision, normal_rows, round_linears_once, upload, use_tf32_with
from flowlm.diffusion.path import FlowPath
from flowlm.diffusion.samplers import Point
from flowlm.methods.elf_sampling import ElfSampler, NoiseSource, Prompts, SamplerConfig
from flowlm.methods.features import EncoderFeature
from flowlm.methods.prompting import Prompter
from flowlm.models.elf import ElfNetwork, ElfShape
from flowlm.pretrained import Pretrained
from flowlm.randomness import derive_seed

BUNDLED_ENCODER = "encoder"


class EncoderSpec(Section):
    model: str  # a Hub id, or BUNDLED_ENCODER: a folder inside the model's
    commit: str | None
    layer: int | None
    latent_std: float


class ElfSpec(Section):
    """All that generation needs besides weights and tokenizer."""

    method: Literal["elf"] = "elf"
    shape: ElfShape
    path: FlowPath
    encoder: EncoderSpec
    canvas: int
    max_prompt_tokens: int | None
    prompt_template: str
    eos_id: int
    sampler: SamplerConfig

    def prompter(self, folder: Path) -> Prompter:
        return Prompter(folder, self.prompt_template, self.canvas, self.max_prompt_tokens)


class Generation(NamedTuple):
    text: str
    ids: list[int]  # up to the first EOS, without it
    ended: bool  # whether an EOS came


class PromptBatch(NamedTuple):
    """Encoded once, and sampled from for any number of seeds and settings."""

    problem_ids: Sequence[str]
    lengths: np.ndarray
    prompts: Prompts


def responses_in(
    canvases: Tensor, prompt_lengths: Iterable[int], eos_id: int
) -> Iterator[tuple[list[int], bool]]:
    """Each row's tokens between its prompt and the first EOS after it, and whether there was one."""
    for canvas, length in zip(canvases.tolist(), prompt_lengths, strict=True):
        ids = canvas[length:]
        yield (ids[: ids.index(eos_id)], True) if eos_id in ids else (ids, False)


class ElfGenerator:
    def __init__(
        self,
        spec: ElfSpec,
        folder: Path,
        weights: Mapping[str, Tensor],
        device: torch.device,
        precision: Precision,
        compile: bool,
    ) -> None:
        """`folder` holds the tokenizer, and the encoder if that is bundled."""
        self.spec, self.device, self.precision, self._compile = spec, device, precision, compile
        self.prompter = spec.prompter(folder)
        encoder = spec.encoder
        source = (
            Pretrained(encoder.model, encoder.commit)
            if encoder.commit
            else Pretrained(str(folder / encoder.model))
        )
        self._encoder = EncoderFeature(source, encoder.layer, encoder.latent_std, precision, device)
        network = ElfNetwork.from_weights(spec.shape, precision, weights).to(device)
        round_linears_once(network.blocks, precision)
        self.sampler = ElfSampler(network, spec.path, spec.canvas, graphed=compile and device.type == "cuda")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enter this around any direct use of `sampler`."""
        before = torch.backends.cuda.matmul.allow_tf32
        use_tf32_with(self.precision)
        try:
            with torch.no_grad(), compiled(self._compile):
                yield
        finally:
            torch.backends.cuda.matmul.allow_tf32 = before

    def latents(self, sequences: Sequence[Sequence[int]], prompt_len: Sequence[int], length: int) -> Tensor:
        """The encoder's clean latents [B, length, D]."""
        vocabulary = Vocabulary(self.spec.shape.vocabulary, self.spec.eos_id, [])
        rows = TokenRows.pad(sequences, prompt_len, length, vocabulary)
        with self.running():
            return self._encoder(rows).unflatten(0, rows.ids.shape)

    def encode(self, problem_ids: Sequence[str], prompts: Sequence[Sequence[int]]) -> PromptBatch:
        lengths = [len(prompt) for prompt in prompts]
        is_prompt = np.arange(max(lengths)) < np.array(lengths)[:, None]
        encoded = Prompts(
            self.latents(prompts, lengths, max(lengths)), upload(is_prompt[..., None], self.device)
        )
        return PromptBatch(problem_ids, np.array(lengths), encoded)

    def noise_source(self, batch: PromptBatch, seed: int) -> NoiseSource:
        return lambda name, size: normal_rows(
            [derive_seed(seed, name, problem) for problem in batch.problem_ids], size, self.device
        )

    def walk(self, batch: PromptBatch, config: SamplerConfig, seed: int) -> Iterator[Point]:
        times = config.times(self.spec.path, seed)
        points = self.sampler.walk(batch.prompts, config, times, self.noise_source(batch, seed))
        for _ in times:
            with self.running():  # left at each yield, so that the caller's code runs in its own modes
                point = next(points)
            yield point

    def read(self, batch: PromptBatch, canvases: Tensor) -> list[Generation]:
        """The responses in decoded canvases [B, S]."""
        responses = responses_in(canvases, batch.lengths, self.spec.eos_id)
        return [Generation(self.prompter.text(ids), ids, ended) for ids, ended in responses]

    def decode(self, batch: PromptBatch, state: Tensor, config: SamplerConfig) -> list[Generation]:
        with self.running():
            return self.read(batch, self.sampler.decode(state, config.guidance)[0])

    def sample(self, batch: PromptBatch, config: SamplerConfig, seed: int) -> list[Generation]:
        (last,) = deque(self.walk(batch, config, seed), maxlen=1)
        return self.decode(batch, self.sampler.endpoint(last, config), config)

    def sampler_config(self, changes: Mapping[str, Any]) -> SamplerConfig:
        """The model's own sampler, with `changes`."""
        return build(SamplerConfig, {**self.spec.sampler.model_dump(), **changes})

    def _batches(self, prompts: Sequence[str], template: bool, size: int) -> Iterator[PromptBatch]:
        ids = [self.prompter.prompt_ids(prompt, template=template) for prompt in prompts]
        # Noise is keyed by a prompt's text and how often it came before, so its neighbours do not matter.
        seen: Counter[str] = Counter()
        keys = []
        for number, prompt in enumerate(prompts):
            self.prompter.check(f"prompt {number}", ids[number])
            keys.append(f"{seen[prompt]}:{prompt}")
            seen[prompt] += 1
        for start in range(0, len(prompts), size):
            yield self.encode(keys[start : start + size], ids[start : start + size])

    @overload
    def generate(self, prompts: str, **options: Any) -> str: ...

    @overload
    def generate(self, prompts: Sequence[str], **options: Any) -> list[str]: ...

    def generate(
        self,
        prompts: str | Sequence[str],
        *,
        seed: int = 0,
        batch: int = 64,
        template: bool = True,
        **sampler: Any,
    ) -> str | list[str]:
        """A response for each prompt. `sampler` takes the keys of a recipe's `sampler` section.

        With `template`, a prompt is a bare question, which is wrapped as it was in training.
        """
        config = self.sampler_config(sampler)
        batches = self._batches([prompts] if isinstance(prompts, str) else prompts, template, batch)
        texts = [generation.text for each in batches for generation in self.sample(each, config, seed)]
        return texts[0] if isinstance(prompts, str) else texts

    def watch(
        self, prompt: str, *, seed: int = 0, template: bool = True, **sampler: Any
    ) -> Iterator[tuple[float, str]]:
        """The time and the decoded prediction after each denoiser call; last, at time 1, the response."""
        config = self.sampler_config(sampler)
        (batch,) = self._batches([prompt], template, 1)
        for point in self.walk(batch, config, seed):
            yield point.t, self.decode(batch, point.prediction, config)[0].text
        yield 1.0, self.decode(batch, self.sampler.endpoint(point, config), config)[0].text
