"""Checksums of files and fingerprints of settings."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from flowlm.storage import write_text


def fingerprint(settings: Any) -> str:
    """A short name for JSON-like settings; equal settings get equal names."""
    return xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True).encode())


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def input_checksum(path: Path, cache_dir: Path, *, reread: bool = False) -> str:
    """The checksum of a file that may be huge: unless `reread`, it is read again only once touched."""
    status = path.stat()
    identity = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    memo = cache_dir / "checksums" / fingerprint(identity)
    if not reread:
        with suppress(OSError):
            return memo.read_text()
    checksum = file_checksum(path)
    with suppress(OSError):  # a full or read-only cache only costs time
        write_text(memo, checksum)
    return checksum
