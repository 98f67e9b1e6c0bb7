"""Checkpoints by parameter name, so that any number of ranks and any ZeRO stage can read them."""

import re
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from flowlm.devices import adopt_device
from flowlm.digests import file_checksum, fingerprint
from flowlm.errors import FlowlmError
from flowlm.progress import say
from flowlm.storage import (
    NewerFormatError,
    flush_to_disk,
    read_manifest,
    remove_folder,
    share_like_its_folder,
    write_manifest,
)
from flowlm.training.optimizer import WEIGHTS, ShardedOptimizer
from flowlm.training.ranks import Ranks

FORMAT, VERSION = "flowlm-checkpoint", 1


def saved_steps(folder: Path) -> list[int]:
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder / "manifest.json", FORMAT, VERSION)
        content = manifest.get("content")
        if content is None or manifest.get("checksum") != fingerprint(content):
            raise FlowlmError(f"{folder / 'manifest.json'} does not match its checksum")
        self.folder = folder
        self.state: dict[str, Any] = content["state"]
        self.kinds: list[str] = content["kinds"]
        self._shapes: dict[str, list[int]] = content["shapes"]
        self._files: dict[str, dict[str, Any]] = content["files"]
        self.identity = fingerprint([file["checksum"] for file in self._files.values()])

    def check(self, share: slice = slice(None)) -> None:
        for name, file in list(self._files.items())[share]:
            path = self.folder / name
            if not path.exists() or file_checksum(path) != file["checksum"]:
                raise FlowlmError(f"{path} is missing or does not match its checksum")

    def check_kind(self, kind: str) -> None:
        if kind not in self.kinds:
            emas = [name.removeprefix("ema-") for name in self.kinds if name.startswith("ema-")]
            raise FlowlmError(
                f"{self.folder} has no {kind}; choose from {', '.join(emas)} or 0 for the raw weights"
            )

    def read_into(self, kind: str, targets: dict[str, tuple[int, Tensor]]) -> None:
        """`targets` gives, by parameter name, a start within it and a flat tensor to fill from there."""
        self.check_kind(kind)
        for file_name, file in self._files.items():
            overlaps = {}
            for name, (stored, size) in file["pieces"].items():
                if name in targets:
                    start, target = targets[name]
                    low, high = max(start, stored), min(start + len(target), stored + size)
                    if low < high:
                        overlaps[name] = (
                            target[low - start : high - start],
                            slice(low - stored, high - stored),
                        )
            if overlaps:
                with safe_open(self.folder / file_name, "pt") as tensors:
                    for name, (target, span) in overlaps.items():
                        target.copy_(tensors.get_slice(f"{kind}/{name}")[span])

    def whole(self, kind: str = WEIGHTS) -> dict[str, Tensor]:
        """The weights, or one EMA of them, as a state dict."""
        tensors = {name: torch.empty(shape) for name, shape in self._shapes.items()}
        self.read_into(kind, {name: (0, tensor.view(-1)) for name, tensor in tensors.items()})
        return tensors

    def restore(self, optimizer: ShardedOptimizer) -> None:
        """All but the weights, which go into the model before ZeRO shards it."""
        for kind, shard in optimizer.shards.items():
            if kind != WEIGHTS:
                self.read_into(
                    kind, {p.name: (p.start, p.of_shard(shard)) for p in optimizer.pieces_of(kind)}
                )


def _damage_in(path: Path, ranks: Ranks) -> str | None:
    """A file that cannot be read just now, or that is too new, is an error and not damage."""
    try:
        Checkpoint(path).check(slice(ranks.rank, None, ranks.count))
    except FlowlmError as error:
        is_unreadable = isinstance(error.__cause__, OSError) and not isinstance(
            error.__cause__, FileNotFoundError
        )
        if is_unreadable or isinstance(error, NewerFormatError):
            raise
        return str(error)
    return None


def newest_sound(folder: Path, ranks: Ranks) -> tuple[Checkpoint | None, list[Path]]:
    """The newest checkpoint that matches its checksums, and the damaged ones after it."""
    damaged: list[Path] = []
    for step in reversed(ranks.first(lambda: saved_steps(folder))):
        path = folder / f"step-{step}"
        if not (faults := list(filter(None, ranks.each(partial(_damage_in, path, ranks))))):
            return Checkpoint(path), damaged
        say(f"Checkpoint step-{step} is damaged: {faults[0]}")
        damaged.append(path)
    if damaged:
        raise FlowlmError(f"every checkpoint in {folder} is damaged; restore one, or choose another output")
    return None, []


def set_aside(damaged: list[Path]) -> None:
    """Out of the way of later saves and of the keep policy, but not deleted."""
    for path in damaged:
        path.rename(path.with_name(f"damaged-{path.name}-{int(time.time())}"))


class CheckpointWriter:
    """Training waits only for the copy to host memory. A checkpoint appears once every rank has written."""

    def __init__(
        self,
        folder: Path,
        ranks: Ranks,
        keep_last: int,
        is_kept: Callable[[int], bool],
        on_saved: Callable[[int], None],
    ) -> None:
        self._folder, self._ranks = folder, ranks.for_background()
        self._keep_last, self._is_kept, self._on_saved = keep_last, is_kept, on_saved
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._writing: Future[None] | None = None
        self._on_host: dict[str, Tensor] = {}

    def allocate(self, optimizer: ShardedOptimizer) -> None:
        """In the background, ahead of the first save: new host memory takes far longer than the copy."""

        def fill() -> None:
            adopt_device(self._ranks.device)
            for kind, shard in optimizer.shards.items():
                self._on_host[kind] = torch.empty(len(shard), pin_memory=shard.is_cuda)
                # Through numpy: torch would start a second OpenMP team, which slows the first for good.
                self._on_host[kind].numpy().fill(0)

        self.wait()
        if self._ranks.rank == optimizer.partition.index:
            self._writing = self._thread.submit(fill)

    def save(self, step: int, optimizer: ShardedOptimizer, state: dict[str, Any]) -> None:
        if not self._on_host and self._writing is None:
            self.allocate(optimizer)
        try:
            self.wait()
        except FlowlmError as error:
            say(f"The last save failed, and step {step} is tried in its place: {error}")
        tensors: dict[str, Tensor] = {}
        if self._ranks.rank == optimizer.partition.index:
            for kind, shard in optimizer.shards.items():
                copy = self._on_host[kind].copy_(shard)
                tensors |= {f"{kind}/{p.name}": p.of_shard(copy) for p in optimizer.pieces_of(kind)}
        content = {"state": state, "kinds": list(optimizer.shards), "shapes": optimizer.partition.shapes}
        pieces = {piece.name: [piece.start, piece.size] for piece in optimizer.partition.pieces}
        self._writing = self._thread.submit(self._write, step, tensors, pieces, content)

    def has_failed(self) -> bool:
        return self._writing is not None and self._writing.done() and self._writing.exception() is not None

    def wait(self) -> None:
        """Raises if the last save failed."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def _write(
        self, step: int, tensors: dict[str, Tensor], pieces: dict[str, Any], content: dict[str, Any]
    ) -> None:
        draft = self._folder / f".step-{step}.partial"
        self._ranks.first(lambda: remove_unfinished(self._folder))  # a failed save may be filling the disk

        def write_share() -> dict[str, Any]:
            if not tensors:
                return {}
            draft.mkdir(parents=True, exist_ok=True)
            path = draft / f"rank-{self._ranks.rank:05d}.safetensors"
            try:
                save_file(tensors, path)
                share_like_its_folder(path)
            except SafetensorError as error:
                raise FlowlmError(f"cannot write {path}: {error}") from error
            flush_to_disk(path)
            return {path.name: {"checksum": file_checksum(path), "pieces": pieces}}

        def publish() -> None:
            manifest = {"content": content, "checksum": fingerprint(content)}
            write_manifest(draft / "manifest.json", FORMAT, VERSION, manifest)
            flush_to_disk(draft)
            draft.rename(self._folder / f"step-{step}")
            flush_to_disk(self._folder)
            self._on_saved(step)
            for old in saved_steps(self._folder)[: -self._keep_last]:
                if not self._is_kept(old):
                    try:
                        remove_folder(self._folder / f"step-{old}")
                    except OSError as error:
                        say(f"Could not remove the checkpoint step-{old}: {error}")

        content["files"] = {
            name: file for share in self._ranks.each(write_share) for name, file in share.items()
        }
        self._ranks.first(publish)


def remove_unfinished(folder: Path) -> None:
    for draft in folder.glob(".*.partial"):
        shutil.rmtree(draft, ignore_errors=True)
