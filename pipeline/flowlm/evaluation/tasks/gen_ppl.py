"""Generative perplexity of unconditional samples. Repetitive text lowers it, so it never comes alone."""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from flowlm.data.plain_tokenizer import PlainTokenizer
from flowlm.data.tables import check_table, first_rows_of, is_on_hub
from flowlm.data.text import TextSource, read_documents
from flowlm.digests import fingerprint
from flowlm.errors import FlowlmError
from flowlm.evaluation.metrics import mean_of_known, repetition_rate, unigram_entropy
from flowlm.evaluation.tasks.base import Problem
from flowlm.evaluation.tasks.measured import MeasuredTask, Measurement
from flowlm.models.tiny import is_tiny, tiny_tokenizer
from flowlm.progress import say

if TYPE_CHECKING:
    from flowlm.pretrained import Pretrained

_DEFAULT_SCORER = "openai-community/gpt2-large"
_DEFAULT_SAMPLES = 1024
_MAX_TOKENS = 1024
_REPEATED_RUN = 4
_DOCUMENT_BREAK = "\n\n"

# Token losses of real passages, by scorer and passage, for every evaluation in this process.
_real_losses: dict[tuple["Pretrained", bytes], np.ndarray] = {}


def _find(name: str, revision: str | None = None) -> "Pretrained":
    from flowlm.pretrained import Pretrained

    return Pretrained(name) if is_tiny(name) else Pretrained.find(name, revision)


def _tokenizer_of(model: "Pretrained") -> PlainTokenizer:
    return PlainTokenizer(tiny_tokenizer() if is_tiny(model.name) else model.tokenizer(), model.name)


def _measure(texts: Sequence[np.ndarray], losses: Sequence[np.ndarray]) -> Measurement:
    rows: list[dict[str, Any]] = [
        {
            "tokens": len(ids),
            "gen_ppl": float(np.exp(loss.mean(dtype=float))) if len(loss) else None,
            "entropy": unigram_entropy(ids.tolist()),
            "repetition": repetition_rate(ids.tolist(), _REPEATED_RUN),
        }
        for ids, loss in zip(texts, losses, strict=True)
    ]
    pooled = np.concatenate(losses)
    means = {name: mean_of_known(row[name] for row in rows) for name in ("entropy", "repetition")}
    return Measurement(
        {"gen_ppl": float(np.exp(pooled.mean(dtype=float))) if len(pooled) else None, **means}, rows
    )


class GenPpl(MeasuredTask):
    libraries = ("torch", "transformers")
    reads_plain_text = True

    def check(self) -> None:
        source = self._real_source()
        check_table(source)
        if not is_on_hub(source) and not next(read_documents(first_rows_of(source)), None):
            raise FlowlmError(f"{source.path} has no text")
        self._models()

    def identity(self, cache_dir: Path) -> str:
        return fingerprint([self.name, self.config.limit])

    def load(self) -> None:
        self._real_source()
        self.problems = [Problem(str(n), "", "") for n in range(self.config.limit or _DEFAULT_SAMPLES)]

    def download(self) -> None:
        for model in self._models():
            model.folder(weights=model == self._scorer)
        next(read_documents(self._real_source()), None)

    def details(self) -> dict[str, Any]:
        return {
            "scorer": self._scorer.name,
            "scorer_commit": self._scorer.commit,
            "real_tokens": len(self._real_ids),
        }

    def measure(self, responses: Sequence[Sequence[str]]) -> list[Measurement]:
        from flowlm.evaluation.perplexity import Scorer

        token_losses = Scorer(self._scorer).token_losses
        measurements = []
        for texts in responses:
            encoded = self._tokenizer.encode([text.strip() for text in texts])
            samples = [np.array(ids[: self._context], dtype=np.int32) for ids in encoded]
            real = self._measure_real(list(map(len, samples)), token_losses).metrics
            own = _measure(samples, token_losses(samples, "scoring samples"))
            metrics = own.metrics | {f"real_{name}": value for name, value in real.items()}
            measurements.append(Measurement(metrics, own.by_sample))
        return measurements

    def _measure_real(
        self, lengths: list[int], token_losses: Callable[[Sequence[np.ndarray], str], list[np.ndarray]]
    ) -> Measurement:
        """A passage starts at the same place whatever its length, so one scoring serves every shorter cut."""
        starts = np.linspace(0, max(0, len(self._real_ids) - self._context), len(lengths)).astype(int)
        passages = [self._real_ids[start : start + self._context] for start in starts]
        cuts = [passage[:length] for passage, length in zip(passages, lengths, strict=True)]
        keys = [(self._scorer, passage.tobytes()) for passage in passages]
        if any(len(_real_losses.get(key, ())) < len(cut) - 1 for key, cut in zip(keys, cuts, strict=True)):
            if sum(lengths) > len(self._real_ids):
                say(
                    f"warning: {self._real_source().path} has {len(self._real_ids):,} tokens and the samples "
                    f"{sum(lengths):,}, so the real passages overlap"
                )
            # With room to spare, for the next seed's or sampler's slightly longer samples.
            reach = max(lengths) * 5 // 4
            losses = token_losses([passage[:reach] for passage in passages], "scoring real text")
            _real_losses.update(zip(keys, losses, strict=True))
        known = (_real_losses.get(key, np.zeros(0)) for key in keys)
        return _measure(cuts, [loss[: len(cut[1:])] for loss, cut in zip(known, cuts, strict=True)])

    def _real_source(self) -> TextSource:
        if self.config.data is None:
            raise FlowlmError(f"the task '{self.name}' needs data: real text to compare the samples with")
        return self.config.data

    @cached_property
    def _scorer(self) -> "Pretrained":
        return _find(self.config.scorer or _DEFAULT_SCORER, self.config.scorer_revision)

    def _models(self) -> list["Pretrained"]:
        return [self._scorer, *map(_find, filter(None, [self.config.real_tokenizer]))]

    @cached_property
    def _tokenizer(self) -> PlainTokenizer:
        return _tokenizer_of(self._scorer)

    @cached_property
    def _context(self) -> int:
        config = None if is_tiny(self._scorer.name) else self._scorer.config()
        return min(_MAX_TOKENS, getattr(config, "max_position_embeddings", _MAX_TOKENS))

    @cached_property
    def _real_ids(self) -> np.ndarray:
        """The source's first documents, joined as in a sample: enough for a full passage for each problem."""
        documents = map(str.strip, read_documents(self._real_source()))
        speller = _tokenizer_of(_find(self.config.real_tokenizer)) if self.config.real_tokenizer else None
        wanted = len(self.problems) * self._context
        ids: list[int] = []
        while len(ids) < wanted and (batch := list(itertools.islice(documents, 256))):
            batch = speller.decode(speller.encode(batch)) if speller else batch
            ids += self._tokenizer.encode([_DOCUMENT_BREAK * bool(ids) + _DOCUMENT_BREAK.join(batch)])[0]
        if not ids:
            raise FlowlmError(f"{self._real_source().path} has no text")
        return np.array(ids[:wanted], dtype=np.int32)
