"""A trained model as text in, text out: what `flowlm.load` returns, whatever the method."""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from flowlm.compilation import compiled
from flowlm.config import Section, build
from flowlm.devices import Precision, normal_rows, upload, use_tf32_with
from flowlm.diffusion.samplers import NoiseSource, Point, Prompts
from flowlm.errors import FlowlmError
from flowlm.methods.prompting import Generation, Prompter, TextLayout
from flowlm.randomness import derive_seed

MAX_NFE = 65536


class SamplerSettings(Section):
    nfe: int

    @property
    def network_calls(self) -> int:
        return self.nfe


class ModelSpec(Section):
    """All that generation needs besides weights and tokenizer: an exported model's config.json."""

    method: str
    text: TextLayout
    sampler: SamplerSettings

    @property
    def canvas(self) -> int:
        return self.text.canvas

    def prompter(self, folder: Path) -> Prompter:
        return Prompter(folder, self.text)

    @abstractmethod
    def open(
        self,
        folder: Path,
        weights: Mapping[str, Tensor],
        device: torch.device,
        precision: Precision,
        compile: bool,
    ) -> "Generator":
        """`folder` holds the tokenizer, and any frozen model that is bundled."""

    @abstractmethod
    def facts(self) -> dict[str, str]:
        """For the model card. The first is the method's name."""

    @abstractmethod
    def meaning_of_weights(self) -> dict[str, Any]:
        """What must match for another run to start from this model."""


class PromptBatch(NamedTuple):
    """Encoded once, and sampled from for any number of seeds and settings."""

    problem_ids: Sequence[str]
    lengths: np.ndarray
    prompts: Prompts

    def rows(self, index: np.ndarray) -> "PromptBatch":
        longest, on_device = self.lengths[index].max(), upload(index, self.prompts.latents.device)
        prompts = Prompts(*(part[on_device, :longest] for part in self.prompts))
        return PromptBatch([self.problem_ids[row] for row in index], self.lengths[index], prompts)


Spec = TypeVar("Spec", bound=ModelSpec)
Settings = TypeVar("Settings", bound=SamplerSettings)


class Generator(ABC, Generic[Spec, Settings]):
    LEVEL: str  # what the method calls its noise level
    _has_varying_rows = False

    def __init__(
        self, spec: Spec, folder: Path, device: torch.device, precision: Precision, compile: bool
    ) -> None:
        self.spec, self.device, self.precision, self._compile = spec, device, precision, compile
        self.prompter = spec.prompter(folder)
        self._graphed = compile and device.type == "cuda"

    @abstractmethod
    def _prompt_latents(self, prompts: Sequence[Sequence[int]], longest: int) -> Tensor:
        """[B, longest, D]"""

    @abstractmethod
    def _points(self, batch: PromptBatch, config: Settings, seed: int) -> Iterator[Point]:
        """One for each call but the last, which reads out the tokens."""

    @abstractmethod
    def _guess(self, batch: PromptBatch, point: Point, config: Settings) -> Tensor:
        """The tokens [B, S] that the model expects at this point."""

    @abstractmethod
    def _finish(self, batch: PromptBatch, last: Point, config: Settings) -> Tensor:
        """The final tokens [B, S]."""

    def _canvas(self, batch: PromptBatch, config: Settings) -> int:
        return self.spec.canvas

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enter this around any direct use of the network."""
        before = torch.backends.cuda.matmul.allow_tf32
        use_tf32_with(self.precision)
        try:
            with torch.no_grad(), compiled(self._compile, varying_rows=self._has_varying_rows):
                yield
        finally:
            torch.backends.cuda.matmul.allow_tf32 = before

    def encode(self, problem_ids: Sequence[str], prompts: Sequence[Sequence[int]]) -> PromptBatch:
        lengths = np.array([len(prompt) for prompt in prompts])
        is_prompt = upload(np.arange(lengths.max())[:, None] < lengths[:, None, None], self.device)
        with self.running():
            return PromptBatch(
                problem_ids, lengths, Prompts(self._prompt_latents(prompts, int(lengths.max())), is_prompt)
            )

    def noise_source(self, batch: PromptBatch, seed: int) -> NoiseSource:
        return lambda name, size: normal_rows(
            [derive_seed(seed, name, problem) for problem in batch.problem_ids], size, self.device
        )

    def walk(self, batch: PromptBatch, config: Settings, seed: int) -> Iterator[Point]:
        with self.running():
            points = self._points(batch, config, seed)
        for _ in range(config.nfe - 1):
            with self.running():  # left at each yield, so that the caller's code runs in its own modes
                point = next(points)
            yield point

    def read(self, batch: PromptBatch, canvases: Tensor) -> list[Generation]:
        """The responses in decoded canvases [B, S]."""
        return [
            self.prompter.response(ids[n:]) for ids, n in zip(canvases.tolist(), batch.lengths, strict=True)
        ]

    def sample(self, batch: PromptBatch, config: Settings, seed: int) -> list[Generation]:
        (last,) = deque(self.walk(batch, config, seed), maxlen=1)
        with self.running():
            made = self.read(batch, self._finish(batch, last, config))
        calls = config.network_calls
        return [each._replace(calls=calls, positions=calls * self._canvas(batch, config)) for each in made]

    def sampler_config(self, changes: Mapping[str, Any]) -> Settings:
        """The model's own sampler, with `changes`."""
        own: Any = self.spec.sampler
        return build(type(own), {**own.model_dump(), **changes})

    def _batches(self, prompts: Sequence[str], template: bool, size: int) -> Iterator[PromptBatch]:
        if size < 1:
            raise FlowlmError(f"batch must be at least 1, not {size}")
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

        With `template`, a prompt is a bare question, which is wrapped as it was in training. A model of
        plain text continues its prompt, and writes freely if that is empty.
        """
        config = self.sampler_config(sampler)
        batches = self._batches([prompts] if isinstance(prompts, str) else prompts, template, batch)
        texts = [generation.text for each in batches for generation in self.sample(each, config, seed)]
        return texts[0] if isinstance(prompts, str) else texts

    def watch(
        self, prompt: str, *, seed: int = 0, template: bool = True, **sampler: Any
    ) -> Iterator[tuple[str, str]]:
        """A caption and the expected text after each call; last, the response."""
        config = self.sampler_config(sampler)
        (batch,) = self._batches([prompt], template, 1)
        for point in self.walk(batch, config, seed):
            with self.running():
                (guess,) = self.read(batch, self._guess(batch, point, config))
            yield f"{self.LEVEL} = {point.level:.4f}", guess.text
        yield "final", self.sample(batch, config, seed)[0].text  # afresh, since it may take a retry
