"""Rates by the clock and by processor time."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from flowlm.devices import seconds_of
from flowlm.training.metrics import peak_memory_gb, peak_tflops


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float  # of all this process's threads; other load on the machine changes it little


def timed(work: Callable[[], object], device: torch.device, repeats: int = 1) -> Timing:
    started = time.process_time()
    return Timing(seconds_of(work, device, repeats), time.process_time() - started)


def rates(rows: float, flops_per_row: float, timing: Timing, device: torch.device) -> dict[str, float | None]:
    """`rows` is one device's share."""
    tflops, peak = rows * flops_per_row / timing.seconds / 1e12, peak_tflops(device)
    return {
        "rows_per_s": rows / timing.seconds,
        "rows_per_cpu_s": rows / timing.cpu_seconds,
        "tflop_per_row": flops_per_row / 1e12,
        "tflops": tflops,
        "mfu": tflops / peak if peak else None,
        "peak_gb": peak_memory_gb(device),
    }
