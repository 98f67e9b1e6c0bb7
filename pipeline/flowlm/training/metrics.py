"""metrics.jsonl, the record of a run, and the speed figures in it."""

import json
import math
import mmap
import os
import re
import resource
from pathlib import Path
from typing import Any, BinaryIO

import torch

from flowlm.devices import device_name

# Dense bf16 peaks from NVIDIA's data sheets, in TFLOP/s; the first name that matches counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def peak_tflops(device: torch.device) -> float | None:
    name = device_name(device)
    return next((peak for model, peak in _PEAKS.items() if model in name), None)


def peak_memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def _size_up_to(file: BinaryIO, step: int) -> int:
    """Searched from the end, so that the time taken does not grow with the run."""
    if not os.fstat(file.fileno()).st_size:
        return 0
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log:
        end = log.rfind(b"\n") + 1
        while end:
            start = log.rfind(b"\n", 0, end - 1) + 1
            if (line := re.match(rb'{"step": (\d+)', log[start:end])) and int(line[1]) <= step:
                break
            end = start
    return end


class MetricsFile:
    def __init__(self, path: Path, resumed_step: int) -> None:
        """Drops what was logged after `resumed_step`, since those steps are about to be repeated."""
        path.touch()
        self._file = path.open("r+b", buffering=0)
        self._file.seek(self._file.truncate(_size_up_to(self._file, resumed_step)))
        self._last_step, self._last_start = None, 0

    def write(self, record: dict[str, Any]) -> None:
        """A second record of the same step, which must extend the first, takes its place."""
        if record["step"] != self._last_step:
            self._last_step, self._last_start = record["step"], self._file.tell()
        # JSON has no NaN.
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
        self._file.seek(self._last_start)
        self._file.write(json.dumps(finite).encode() + b"\n")

    def commit(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
