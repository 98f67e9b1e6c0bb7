"""Plain text to full rows: documents are tokenised, joined end to end and cut at the canvas."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from flowlm.data.tokens import TokenWriter, Vocabulary
from flowlm.errors import FlowlmError
from flowlm.progress import progress
from flowlm_prep.columns import Source
from flowlm_prep.report import Tally, make_report
from flowlm_prep.settings import DataConfig, Packing
from flowlm_prep.sources import read_texts
from flowlm_prep.tokenizing import DocumentTokenizer

_BATCH_CHARACTERS = 1 << 20
_SHARD_TOKENS = 1 << 25


class PackedWriter(TokenWriter):
    """Takes a stream of tokens for each split. Only what is left at a stream's very end is lost."""

    def __init__(self, folder: Path, canvas: int, vocabulary: Vocabulary, packing: Packing) -> None:
        super().__init__(folder, canvas, vocabulary)
        self._margin = int(packing.frame)
        self.width = canvas - 2 * self._margin
        self.rows: dict[str, int] = {}
        self._left_over: dict[str, np.ndarray] = {}

    def extend(self, split: str, ids: np.ndarray, max_rows: int | None = None) -> None:
        ids = np.concatenate([self._left_over.get(split, ids[:0]), ids])
        whole = len(ids) - len(ids) % self.width
        self._left_over[split] = ids[whole:]
        done = self.rows.setdefault(split, 0)
        pieces = ids[:whole].reshape(-1, self.width)[: None if max_rows is None else max_rows - done]
        rows = np.pad(pieces, [(0, 0), (self._margin,) * 2], constant_values=self._vocabulary.eos_id)
        # A shard waits in memory, and these rows are all full, so shards are measured in tokens.
        shard_rows = max(1, _SHARD_TOKENS // self._canvas)
        for part in np.split(rows, range(-done % shard_rows or shard_rows, len(rows), shard_rows)):
            self.add(split, part.ravel(), np.zeros(len(part), int), np.full(len(part), self._canvas))
            self.rows[split] += len(part)
            if self.rows[split] % shard_rows == 0 and self._pending.get(split):
                self._write_shard(split)


def write_packed_rows(
    config: DataConfig, tokenizer: DocumentTokenizer, writer: PackedWriter
) -> dict[str, Any]:
    """Returns the report."""
    validation = config.validation
    max_rows = validation.max_rows if validation else None
    held_out_share = validation.fraction if validation and not validation.source else 0.0
    tallies = [Tally(source.path) for source in config.all_sources]

    def add_validation(documents: list[str]) -> bool:
        """Whether there is room for more."""
        if writer.rows.get("validation", 0) != max_rows:
            writer.extend("validation", tokenizer.encode(documents), max_rows)
        return writer.rows["validation"] != max_rows

    def refuse_if_empty(split: str, remedy: str) -> None:
        if not writer.rows.get(split):
            raise FlowlmError(f"data.{split} has fewer than the {writer.width} tokens of one row; {remedy}")

    # First, so that a fault in it shows before the long part.
    if validation and validation.source:
        all(map(add_validation, _batches(read_texts(validation.source, tallies[-1]), validation.source)))
        refuse_if_empty("validation", "give it more text, or lower data.canvas")
    for source, tally in zip(config.sources, tallies, strict=False):
        for repeat in range(int(np.ceil(source.weight))):
            counted = Tally(source.path) if repeat else tally
            for batch in _batches(read_texts(source, counted), source):
                batch, held_out = _divide(batch, 1 - held_out_share, seed=0)
                if held_out and not repeat:
                    tally.set_aside["held out for validation"] += len(held_out)
                    add_validation(held_out)
                writer.extend("train", tokenizer.encode(_divide(batch, source.weight - repeat, seed=1)[0]))
        tally.check(config.max_dropped)
    refuse_if_empty("train", "give it more text, or lower data.canvas")
    if validation:
        refuse_if_empty("validation", "raise its fraction, or give it a source")
    return make_report(tallies, dict(sorted(writer.rows.items())), tokenizer.warnings)


def _divide(documents: list[str], share: float, seed: int) -> tuple[list[str], list[str]]:
    """A random share, and the rest. The draw is a hash of the text, so equal documents stay together."""
    if share >= 1:
        return documents, []
    parts: tuple[list[str], list[str]] = [], []
    for document in documents:
        parts[xxh3_64_intdigest(document.strip().encode(), seed) >= share * 2**64].append(document)
    return parts


def _batches(documents: Iterable[str | None], source: Source) -> Iterator[list[str]]:
    batch, size = [], 0
    with progress(documents, label=f"packing {Path(source.path).name}", unit="document") as rows:
        for document in filter(None, rows):
            batch.append(document)
            size += len(document)
            if size >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
    yield batch
