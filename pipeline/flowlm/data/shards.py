"""Feature shards: WebDataset tars with an offset index beside each. docs/formats.md describes the files."""

import functools
import math
import os
import resource
import tarfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from filelock import FileLock
from torch import Tensor

from flowlm.data.codecs import Codec, PackedBatch, stored_blocks
from flowlm.data.tokens import TokenRows
from flowlm.digests import input_checksum
from flowlm.errors import FlowlmError
from flowlm.storage import atomic_file, read_manifest, remove_drafts, write_manifest

FORMAT, VERSION = "flowlm-features", 1
# A record has a checksum up to the end of each quarter, so that its start can be read and checked alone.
_QUARTERS = 4
_HEADER_BYTES = 2048


@dataclass(frozen=True)
class ShardLayout:
    rows: int
    shard_rows: int
    width: int
    blocks: list[str]
    codec: Codec
    made_from: dict[str, Any]  # what the folder's fingerprint covers


class ShardSet:
    """One feature of one split. A shard exists once its index does."""

    def __init__(self, folder: Path, layout: ShardLayout) -> None:
        """`layout` applies to a new set; an existing one keeps its own."""
        self.folder, self.layout = folder, layout
        self._manifest = folder / "manifest.json"
        self._adopt_manifest()

    def _adopt_manifest(self) -> None:
        if self._manifest.exists():
            self.layout = ShardLayout(**read_manifest(self._manifest, FORMAT, VERSION)["layout"])

    def create(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".manifest.lock"):
            if not self._manifest.exists():
                write_manifest(self._manifest, FORMAT, VERSION, {"layout": asdict(self.layout)})
        self._adopt_manifest()

    def __len__(self) -> int:
        return math.ceil(self.layout.rows / self.layout.shard_rows)

    def row_ids(self, shard: int) -> np.ndarray:
        first = shard * self.layout.shard_rows
        return np.arange(first, min(first + self.layout.shard_rows, self.layout.rows))

    def tar_path(self, shard: int) -> Path:
        return self.folder / f"{shard:06d}.tar"

    def _index_path(self, shard: int) -> Path:
        return self.folder / f"{shard:06d}.index.npy"

    def index(self, shard: int) -> np.ndarray:
        """uint64 (offset, size, four checksums) for each row's record; last, (0, size, seal, 0, 0, 0)."""
        index = np.load(self._index_path(shard))
        if index.shape != (len(self.row_ids(shard)) + 1, 2 + _QUARTERS):
            raise ValueError("its index has the wrong shape")
        return index

    def missing(self) -> list[int]:
        names = {path.name for path in self.folder.glob("*")}
        return [s for s in range(len(self)) if not {self.tar_path(s).name, self._index_path(s).name} <= names]

    def is_sound(self, shard: int, *, reread: bool = False) -> bool:
        """Whether the shard matches its checksums. Unless `reread`, untouched files are not read again."""
        try:
            index = self.index(shard)
            checksum = input_checksum(self.tar_path(shard), self.folder, reread=reread)
        except (FileNotFoundError, ValueError, EOFError):
            return False
        return int(index[-1, 2]) == _seal(index[:-1], checksum)

    def lock(self, shard: int) -> FileLock:
        return FileLock(self.folder / ".locks" / f"{shard:06d}")

    @contextmanager
    def writer(self, shard: int) -> Iterator[Callable[[int, bytes], None]]:
        """Yield `write(row_id, record)`, to be called for each row in any order. Hold `lock(shard)`."""
        from webdataset import TarWriter

        tar_path, index_path, row_ids = self.tar_path(shard), self._index_path(shard), self.row_ids(shard)
        index_path.unlink(missing_ok=True)
        remove_drafts(tar_path)
        remove_drafts(index_path)
        index = np.zeros((len(row_ids) + 1, 2 + _QUARTERS), dtype=np.uint64)
        with (
            atomic_file(tar_path) as draft,
            draft.open("wb") as file,
            TarWriter(file, encoder=False, mtime=0, format=tarfile.USTAR_FORMAT) as tar,
        ):

            def write(row_id: int, record: bytes) -> None:
                offset = tar.tarstream.offset + tarfile.BLOCKSIZE
                tar.write({"__key__": f"{row_id:09d}", "safetensors": record})
                index[row_id - row_ids[0]] = offset, len(record), *_quarter_checksums(record)

            yield write
            assert index[:-1, 1].all(), "a row was not written"
        index[-1, :3] = 0, tar_path.stat().st_size, _seal(index[:-1], input_checksum(tar_path, self.folder))
        with atomic_file(index_path) as draft, draft.open("wb") as file:
            np.save(file, index)


def _quarter_checksums(record: bytes) -> Iterator[int]:
    running, view = xxhash.xxh3_64(), memoryview(record)
    for quarter in range(_QUARTERS):
        running.update(view[len(view) * quarter // _QUARTERS : len(view) * (quarter + 1) // _QUARTERS])
        yield running.intdigest()


def _seal(row_entries: np.ndarray, tar_checksum: str) -> int:
    """One checksum over the tar and the index, so that damage to either shows."""
    return xxhash.xxh3_64_intdigest(row_entries.tobytes() + tar_checksum.encode())


class ShardReader:
    """Rows by number, each checked against its checksum. Safe to share between threads."""

    def __init__(
        self, shards: ShardSet, block_sizes: Callable[[TokenRows], np.ndarray] | None = None
    ) -> None:
        """`block_sizes` says how much of a record a row on a shorter canvas needs."""
        if missing := shards.missing():
            raise FlowlmError(
                f"{shards.folder} lacks {len(missing)} of its {len(shards)} shards; run `flowlm cache` first"
            )
        self._shards, self._block_sizes = shards, block_sizes
        self._index = functools.cache(shards.index)
        # Opening a file is slow on cluster file systems, so tars stay open as far as the limit allows.
        self._open: dict[int, int] = {}
        self._max_open = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8
        weakref.finalize(self, _close_all, self._open)

    def _read_span(self, shard: int, offset: int, size: int) -> bytes:
        if shard in self._open:
            return os.pread(self._open[shard], size, offset)
        descriptor = os.open(self._shards.tar_path(shard), os.O_RDONLY)
        try:
            return os.pread(descriptor, size, offset)
        finally:
            if len(self._open) >= self._max_open or self._open.setdefault(shard, descriptor) != descriptor:
                os.close(descriptor)

    def record(self, row_id: int, sizes: list[int] | None = None) -> bytes:
        """With `sizes`, only as many quarters as hold that many positions of each block."""
        shard, place = divmod(row_id, self._shards.layout.shard_rows)
        try:
            index = self._index(shard)
            offset, size, *checksums = index[place].tolist()
            size, quarters = min(size, int(index[-1, 1])), _QUARTERS
            if sizes is not None:
                wanted = stored_blocks(
                    self._read_span(shard, offset, _HEADER_BYTES), self._shards.layout.blocks, sizes
                )
                end = max((span.stop for block in wanted for span in block.spans.values()), default=size)
                quarters = min(_QUARTERS, end * _QUARTERS // max(size, 1) + 1)
            record, checksum = (
                self._read_span(shard, offset, size * quarters // _QUARTERS),
                checksums[quarters - 1],
            )
            if xxhash.xxh3_64_intdigest(record) != checksum:
                raise ValueError("wrong checksum")
        except (OSError, ValueError, EOFError, OverflowError, KeyError, TypeError) as error:
            raise FlowlmError(
                f"{self._shards.tar_path(shard)} is damaged at row {row_id} ({error}); "
                "run `flowlm verify`, then `flowlm cache` to rebuild it"
            ) from error
        return record

    def fetch(self, row_ids: np.ndarray, rows: TokenRows, device: torch.device) -> Callable[[], Tensor]:
        layout = self._shards.layout
        sizes = None if self._block_sizes is None or rows.canvases is None else self._block_sizes(rows)
        wanted = [None] * len(row_ids) if sizes is None else sizes.tolist()
        records = list(map(self.record, row_ids.tolist(), wanted))
        return PackedBatch(records, layout.blocks, layout.width, device, sizes).decode


def _close_all(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
