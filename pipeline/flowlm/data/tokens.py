"""Token shards: the output of `prepare`. docs/formats.md describes the files."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from flowlm.digests import file_checksum, input_checksum
from flowlm.errors import FlowlmError
from flowlm.storage import read_manifest, write_manifest

FORMAT, VERSION = "flowlm-tokens", 1
SHARD_ROWS = 1 << 18


@dataclass(frozen=True)
class Vocabulary:
    size: int
    eos_id: int
    special_ids: list[int]


@dataclass(frozen=True)
class TokenRows:
    """Canvases: prompt, response, one EOS, then a tail of more EOS."""

    ids: np.ndarray  # [B, S] int64
    prompt_len: np.ndarray  # [B]
    total_len: np.ndarray  # [B], up to and including the first EOS
    is_content: np.ndarray  # [B, S], within total_len and not a special token
    drops_prompt: np.ndarray | None = None  # [B], rows whose response must be blind to the prompt
    canvases: np.ndarray | None = None  # [B], where rows end before S; a canvas may cut its row short

    @classmethod
    def pad(
        cls,
        sequences: Sequence[Sequence[int] | np.ndarray],
        prompt_len: Sequence[int] | np.ndarray,
        canvas: int,
        vocabulary: Vocabulary,
    ) -> "TokenRows":
        total_len = np.array([len(sequence) for sequence in sequences], dtype=np.int64)
        is_valid = np.arange(canvas) < total_len[:, None]
        ids = np.full(is_valid.shape, vocabulary.eos_id, dtype=np.int64)
        ids[is_valid] = np.concatenate(sequences)
        is_content = is_valid & ~np.isin(ids, vocabulary.special_ids)
        return cls(ids, np.asarray(prompt_len, dtype=np.int64), total_len, is_content)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice | np.ndarray) -> "TokenRows":
        return replace(self, **{name: part[rows] for name, part in vars(self).items() if part is not None})

    def cropped(self, length: int) -> "TokenRows":
        """The first `length` positions of every row."""
        ids, is_content, total_len = self.ids[:, :length], self.is_content[:, :length], self.total_len
        return replace(self, ids=ids, is_content=is_content, total_len=np.minimum(total_len, length))

    @property
    def canvas_len(self) -> np.ndarray:
        return np.full(len(self), self.ids.shape[1]) if self.canvases is None else self.canvases

    @property
    def is_on_canvas(self) -> np.ndarray:
        return np.arange(self.ids.shape[1]) < self.canvas_len[:, None]

    @property
    def is_prompt(self) -> np.ndarray:
        return np.arange(self.ids.shape[1]) < self.prompt_len[:, None]

    @property
    def is_valid(self) -> np.ndarray:
        return np.arange(self.ids.shape[1]) < self.total_len[:, None]

    @property
    def is_dropped_prompt(self) -> np.ndarray:
        return self.is_prompt & (False if self.drops_prompt is None else self.drops_prompt[:, None])

    @property
    def is_response_content(self) -> np.ndarray:
        return self.is_content & ~self.is_prompt & self.is_on_canvas


class TokenWriter:
    """Streams rows into a folder. Fill it inside `storage.atomic_folder`."""

    def __init__(self, folder: Path, canvas: int, vocabulary: Vocabulary) -> None:
        self._folder, self._canvas, self._vocabulary = folder, canvas, vocabulary
        self._pending: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
        self._shards: dict[str, list[dict[str, Any]]] = {}
        self._in_response = np.zeros(vocabulary.size, dtype=bool)

    def add(self, split: str, ids: np.ndarray, prompt_len: np.ndarray, total_len: np.ndarray) -> None:
        """Append rows. `ids` holds them end to end, each as prompt, response and one EOS."""
        if len(total_len) == 0:
            return
        position = np.arange(len(ids)) - np.repeat(np.cumsum(total_len) - total_len, total_len)
        self._in_response[ids[position >= np.repeat(prompt_len, total_len)]] = True
        pending = self._pending.setdefault(split, [])
        pending.append((ids.astype(np.int32), np.stack([prompt_len, total_len], axis=1).astype(np.int32)))
        while sum(len(lengths) for _, lengths in self._pending[split]) >= SHARD_ROWS:
            self._write_shard(split)

    def _write_shard(self, split: str) -> None:
        ids, lengths = map(np.concatenate, zip(*self._pending[split], strict=True))
        cut = lengths[:SHARD_ROWS, 1].sum()
        self._pending[split] = [(ids[cut:].copy(), lengths[SHARD_ROWS:])] if cut < len(ids) else []
        shards = self._shards.setdefault(split, [])
        shard = {"name": f"{split}-{len(shards):05d}"}
        for part, array in (("ids", ids[:cut]), ("lengths", lengths[:SHARD_ROWS])):
            path = self._folder / f"{shard['name']}.{part}.npy"
            np.save(path, array)
            shard[part] = file_checksum(path)
        shards.append(shard)

    def finish(self, report: dict[str, Any]) -> None:
        """Write the manifest. `report` says where the rows came from and which were dropped."""
        for split in [split for split, pending in self._pending.items() if pending]:
            self._write_shard(split)
        np.save(self._folder / "response_tokens.npy", np.flatnonzero(self._in_response))
        content = {
            "canvas": self._canvas,
            "vocabulary": asdict(self._vocabulary),
            "splits": self._shards,
            "report": report,
        }
        write_manifest(self._folder / "manifest.json", FORMAT, VERSION, content)


class TokenSplit:
    """Random access to the rows of one split, through memory maps."""

    def __init__(
        self, folder: Path, shards: list[dict[str, Any]], canvas: int, vocabulary: Vocabulary
    ) -> None:
        self.canvas, self.vocabulary = canvas, vocabulary
        self.checksum = xxhash.xxh3_64_hexdigest("".join(s["ids"] + s["lengths"] for s in shards).encode())
        try:
            self._ids = [np.asarray(np.load(folder / f"{s['name']}.ids.npy", mmap_mode="r")) for s in shards]
            lengths = [np.load(folder / f"{s['name']}.lengths.npy") for s in shards]
        except (OSError, ValueError, EOFError) as error:
            raise FlowlmError(f"{folder} is damaged ({error}); run `flowlm prepare` again") from error
        self.prompt_len, self.total_len = np.concatenate(lengths).T
        self._shard = np.repeat(np.arange(len(shards)), [len(part) for part in lengths])
        self._end = np.concatenate([np.cumsum(part[:, 1], dtype=np.int64) for part in lengths])

    def __len__(self) -> int:
        return len(self.total_len)

    def read(self, rows: np.ndarray) -> TokenRows:
        spans = zip(self._shard[rows], self._end[rows], self.total_len[rows], strict=True)
        sequences = [self._ids[shard][end - length : end] for shard, end, length in spans]
        return TokenRows.pad(sequences, self.prompt_len[rows], self.canvas, self.vocabulary)


class TokenSet:
    """A prepared corpus: its splits ("train", maybe "validation") and the tokenizer that made them."""

    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder / "manifest.json", FORMAT, VERSION)
        self.folder = folder
        self.tokenizer_folder = folder / "tokenizer"
        self.canvas: int = manifest["canvas"]
        self.vocabulary = Vocabulary(**manifest["vocabulary"])
        self.report: dict[str, Any] = manifest["report"]
        self._shards: dict[str, list[dict[str, Any]]] = manifest["splits"]

    @cached_property
    def splits(self) -> dict[str, TokenSplit]:
        return {
            name: TokenSplit(self.folder, shards, self.canvas, self.vocabulary)
            for name, shards in self._shards.items()
        }

    def response_tokens(self) -> list[int]:
        """Every id that occurs after a prompt, EOS included: all that the token head is asked for."""
        return np.load(self.folder / "response_tokens.npy").tolist()

    def damaged_files(self, *, reread: bool = False) -> list[Path]:
        """Unless `reread`, untouched files are not read again."""
        expected = {
            self.folder / f"{shard['name']}.{part}.npy": shard[part]
            for shards in self._shards.values()
            for shard in shards
            for part in ("ids", "lengths")
        }
        return [
            path
            for path, sum_ in expected.items()
            if not path.exists() or input_checksum(path, self.folder.parent, reread=reread) != sum_
        ]
