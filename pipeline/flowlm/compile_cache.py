"""Compiled kernels, kept where a requeued job on other nodes finds them.

The compiler's own folder stays on each node's disk: its thousands of small files and their locks do badly
on a shared file system. What is shared is a few archives, each written whole and named by its checksum.
An archive is code, so only the user's own are loaded, though others may share the cache.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash

from flowlm.devices import device_name
from flowlm.digests import fingerprint
from flowlm.storage import atomic_file


def _keys(info: Any) -> set[str]:
    return {key for keys in info.artifacts.values() for key in keys} if info else set()


class CompileCache:
    """It only saves time, so a missing, damaged or read-only folder is no error."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder = folder / fingerprint([torch.__version__, device_name(device), os.getuid()])
        self._stored: set[str] = set()
        self._own: Path | None = None

    def load(self) -> None:
        for path in sorted(self._folder.glob("*.bin")):
            with suppress(OSError), path.open("rb") as file:
                status = os.fstat(file.fileno())
                if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                    continue
                archive = file.read()
                if xxhash.xxh3_64_hexdigest(archive) == path.stem:
                    self._stored |= _keys(torch.compiler.load_cache_artifacts(archive))

    def save(self) -> None:
        """Writes only if this process has compiled something that no archive held."""
        archive, info = torch.compiler.save_cache_artifacts() or (b"", None)
        if _keys(info) <= self._stored:
            return
        path = self._folder / f"{xxhash.xxh3_64_hexdigest(archive)}.bin"
        with suppress(OSError):
            with atomic_file(path) as draft:
                draft.touch(0o600)
                draft.write_bytes(archive)
            self._stored |= _keys(info)
            earlier, self._own = self._own, path
            if earlier is not None:
                earlier.unlink()  # the new archive holds all that it did
