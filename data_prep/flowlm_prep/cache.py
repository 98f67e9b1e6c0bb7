"""The cache stage: token shards become feature shards."""

import shutil
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
from filelock import Timeout
from pydantic import Field, PositiveInt
from torch import Tensor

from flowlm.config import Section
from flowlm.data.codecs import Codec, encode_rows
from flowlm.data.shards import ShardLayout, ShardSet
from flowlm.data.tokens import TokenRows, TokenSplit
from flowlm.devices import Precision, PrecisionChoice, handed_over
from flowlm.digests import fingerprint
from flowlm.errors import FlowlmError
from flowlm.methods.elastic import Elastic
from flowlm.pretrained import Pretrained
from flowlm.progress import progress
from flowlm.randomness import derive_rng

_MEASURED_ROWS = 24
_TAR_OVERHEAD = 512 + 256 + 24  # a row's header, its mean padding, its index entry


class CacheConfig(Section):
    dir: str = "cache"
    codec: Codec = "compact"
    precision: PrecisionChoice = "auto"  # of the frozen models
    shard_rows: int = Field(default=2048, gt=0, le=1 << 20)
    batch_tokens: PositiveInt | None = None  # None: 65,536 on a GPU and 2,048 on a CPU


class Feature(Protocol):
    BLOCKS: ClassVar[dict[str, float]]  # each block's bound on the stored error
    source: Pretrained
    precision: Precision

    def settings(self) -> dict[str, object]: ...

    def block_sizes(self, rows: TokenRows) -> np.ndarray:
        """[B, blocks] positions."""

    def __call__(self, rows: TokenRows) -> Tensor:
        """[N, width]: each row's blocks in order, row after row."""


@dataclass(frozen=True)
class CacheJob:
    """One feature of one split."""

    name: str
    feature: Feature
    tokens: TokenSplit
    shards: ShardSet
    batch_rows: int
    trim: Elastic | None = None  # store only as much of each tail as this training reads

    @classmethod
    def of(
        cls,
        name: str,
        feature: Feature,
        width: int,
        tokens: TokenSplit,
        config: CacheConfig,
        on_gpu: bool,
        trim: Elastic | None = None,
    ) -> "CacheJob":
        cache_dir = Path(config.dir)
        made_from: dict[str, Any] = {
            "tokens": tokens.checksum,
            "canvas": tokens.canvas,
            "eos_id": tokens.vocabulary.eos_id,
            "special_ids": tokens.vocabulary.special_ids,
            "model": feature.source.identity(cache_dir, weights=True),
            "precision": feature.precision,
            "codec": config.codec,
            **feature.settings(),
            **({"trim": [trim.ladder.model_dump(), trim.config.loose_steps]} if trim else {}),
        }
        layout = ShardLayout(
            len(tokens), config.shard_rows, width, list(feature.BLOCKS), config.codec, made_from
        )
        shards = ShardSet(cache_dir / f"{name}-{fingerprint(made_from)}", layout)
        batch_tokens = config.batch_tokens or (65536 if on_gpu else 2048)
        return cls(name, feature, tokens, shards, max(1, batch_tokens // tokens.canvas), trim)

    def _read(self, row_ids: np.ndarray) -> TokenRows:
        rows = self.tokens.read(row_ids)
        return replace(rows, canvases=self.trim.longest_canvases(rows)) if self.trim else rows

    def _batches(self, row_ids: np.ndarray) -> Iterator[tuple[np.ndarray, TokenRows, Tensor]]:
        """Rows of like length go together, so that little of a batch is padding."""
        by_length = row_ids[np.argsort(-self.tokens.total_len[row_ids], kind="stable")]
        for start in range(0, len(by_length), self.batch_rows):
            ids = by_length[start : start + self.batch_rows]
            rows = self._read(ids)
            yield ids, rows, self.feature(rows)

    def _records(self, ids: np.ndarray, rows: TokenRows, values: Tensor) -> Iterator[tuple[int, bytes]]:
        if not values.isfinite().all():
            raise FlowlmError(
                f"{self.feature.source.name} gave non-finite states for one of the rows {ids.tolist()}"
            )
        bounds = self.feature.BLOCKS
        blocks = iter(values.split(self.feature.block_sizes(rows).flatten().tolist()))
        by_row = [{name: next(blocks) for name in bounds} for _ in ids]
        return zip(ids.tolist(), encode_rows(by_row, bounds, self.shards.layout.codec), strict=True)

    def write_shard(self, shard: int, on_rows: Callable[[int], object]) -> None:
        """While the model runs on one batch, another thread encodes and writes the one before."""
        with self.shards.writer(shard) as write, ThreadPoolExecutor(1, "shard-writer") as thread:

            def store(ids: np.ndarray, rows: TokenRows, values: Tensor, turn: AbstractContextManager) -> None:
                with turn:
                    records = self._records(ids, rows, values)
                for row_id, record in records:
                    write(row_id, record)
                on_rows(len(ids))

            writing: deque[Future[None]] = deque()
            for ids, rows, values in self._batches(self.shards.row_ids(shard)):
                writing.append(thread.submit(store, ids, rows, values, handed_over(values)))
                if len(writing) > 2:
                    writing.popleft().result()
            for rest in writing:
                rest.result()

    def bytes_per_row(self) -> float:
        """From finished shards, or else by encoding a few rows: the codec's size depends on the values."""
        shards = self.shards
        if done := sorted(set(range(len(shards))) - set(shards.missing()))[:64]:
            return sum(shards.tar_path(s).stat().st_size for s in done) / sum(
                len(shards.row_ids(s)) for s in done
            )
        rng = derive_rng("size")
        many = self._read(rng.choice(len(self.tokens), min(len(self.tokens), 4096), replace=False))
        # A row from the middle of each stratum of length, so that a few stand for all.
        order = np.argsort(self.tokens.total_len, kind="stable")
        few = order[((np.arange(_MEASURED_ROWS) + 0.5) / _MEASURED_ROWS * len(order)).astype(int)]
        measured = sum(len(record) for batch in self._batches(few) for _, record in self._records(*batch))
        positions = self.feature.block_sizes(self._read(few)).sum()
        return measured / max(positions, 1) * self.feature.block_sizes(many).sum(1).mean() + _TAR_OVERHEAD

    def missing_rows(self) -> int:
        return sum(len(self.shards.row_ids(shard)) for shard in self.shards.missing())

    def bytes_to_write(self) -> float:
        return rows * self.bytes_per_row() if (rows := self.missing_rows()) else 0.0


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def check_room(jobs: Sequence[CacheJob], cache_dir: Path) -> None:
    free = free_bytes(cache_dir)
    # No codec is larger than fp32, so a small cache needs no measuring.
    if sum(len(job.tokens) * (4 * job.tokens.canvas * job.shards.layout.width + 4096) for job in jobs) < free:
        return
    if (needed := sum(job.bytes_to_write() for job in jobs)) > free:
        raise FlowlmError(
            f"the cache needs {needed / 1e9:,.2f} GB more, and {cache_dir} has {free / 1e9:,.2f} GB free; "
            "set cache.dir, or encoder.live=true or teacher.live=true"
        )


def share_of(jobs: Sequence[CacheJob], worker: int, workers: int) -> list[tuple[CacheJob, int]]:
    """Every worker finds the same split, whatever is finished by the time it starts."""
    return [(job, shard) for job in jobs for shard in range(len(job.shards))][worker::workers]


def cache(jobs: Sequence[CacheJob], worker: int = 0, workers: int = 1) -> int:
    """Write this worker's missing or damaged shards, and return how many that was."""
    if not jobs:
        return 0
    cache_dir = jobs[0].shards.folder.parent
    try:
        for job in jobs:
            job.shards.create()
        todo = [
            (job, shard) for job, shard in share_of(jobs, worker, workers) if not job.shards.is_sound(shard)
        ]
        if not todo:
            return 0
        check_room(jobs, cache_dir)
        return _write_all(todo)
    except OSError as error:
        raise FlowlmError(
            f"cannot write the cache in {cache_dir}: {error}; finished shards are kept"
        ) from error


def _write_all(todo: list[tuple[CacheJob, int]]) -> int:
    written = 0
    queue = deque((job, shard, False) for job, shard in todo)
    with progress(label="cache", unit="row", total=sum(len(job.shards.row_ids(s)) for job, s in todo)) as bar:
        while queue:
            job, shard, wait = queue.popleft()
            try:
                with job.shards.lock(shard).acquire(blocking=wait):
                    if job.shards.is_sound(shard):
                        bar.update(len(job.shards.row_ids(shard)))
                    else:
                        job.write_shard(shard, bar.update)
                        written += 1
            except Timeout:
                # Another job is writing it. Come back last, in case that job dies.
                queue.append((job, shard, True))
    return written


def bad_shards(jobs: Sequence[CacheJob], worker: int = 0, workers: int = 1) -> Mapping[Path, str]:
    """Read every byte of this worker's shards. The next `cache` rebuilds the ones found bad."""
    faults = {}
    for job, shard in progress(share_of(jobs, worker, workers), label="verify", unit="shard"):
        if not job.shards.is_sound(shard, reread=True):
            path = job.shards.tar_path(shard)
            faults[path] = "damaged" if path.exists() else "missing"
    return faults
