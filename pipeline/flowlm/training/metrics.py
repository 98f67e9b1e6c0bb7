"""metrics.jsonl, the record of a run, and the speed figures in it."""

import json
import math
import os
import resource
from pathlib import Path
from typing import Any

import torch

# Dense bf16 peaks from NVIDIA's data sheets, in TFLOP/s; the first name that matches counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def peak_tflops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak for model, peak in _PEAKS.items() if model in name), None)


def peak_memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


class MetricsFile:
    def __init__(self, path: Path, size_at_checkpoint: int) -> None:
        """Drops what was logged after the checkpoint, since those steps are about to be repeated."""
        self._file = path.open("ab", buffering=0)
        self._file.truncate(min(size_at_checkpoint, self._file.tell()))

    def write(self, record: dict[str, Any]) -> None:
        # JSON has no NaN.
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
        self._file.write(json.dumps(finite).encode() + b"\n")

    def commit(self) -> int:
        """Make the log durable, and return the size to store with a checkpoint."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()
