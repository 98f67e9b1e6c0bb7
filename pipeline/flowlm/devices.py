"""The device that this process computes on, and its precision."""

import functools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

Precision = Literal["bf16", "fp32"]
PrecisionChoice = Literal["auto", "bf16", "fp32"]


def local_device() -> torch.device:
    """This rank's GPU among those that the job may see, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # With srun --gpus-per-task, each rank sees only its own GPU.
    index = int(os.environ.get("LOCAL_RANK", 0)) if torch.cuda.device_count() > 1 else 0
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def adopt_device(device: torch.device) -> None:
    """For a new thread. It starts on GPU 0, and using that would open a context there from every rank."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


def handed_over(values: Tensor) -> AbstractContextManager[None]:
    """For another thread to work on `values` in, without waiting for what this one queues after them.

    That thread must hold `values` until its own work on the device has ended.
    """
    if not values.is_cuda:
        return nullcontext()
    ready = torch.cuda.current_stream(values.device).record_event()

    @contextmanager
    def beside() -> Iterator[None]:
        adopt_device(values.device)
        stream = _side_stream(values.device)
        stream.wait_event(ready)
        with torch.cuda.stream(stream):
            yield

    return beside()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since the allocator keeps freed memory apart for each stream."""
    return torch.cuda.Stream(device)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def seconds_of(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Until the device has finished all the repeats."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize(device)
    return time.perf_counter() - started


def resolve_precision(choice: PrecisionChoice, device: torch.device | None = None) -> Precision:
    """`auto` is bf16 where the hardware multiplies it natively; emulated, it is slower than fp32."""
    if choice != "auto":
        return choice
    if (device or local_device()).type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return "bf16" if native else "fp32"


def use_tf32_with(precision: Precision) -> None:
    """Beside bf16, the products that stay fp32 run in TF32 on a GPU, as in the papers."""
    torch.backends.cuda.matmul.allow_tf32 = precision == "bf16"


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16", cache_enabled=False)


def round_linears_once(module: nn.Module, precision: Precision) -> None:
    """For frozen weights: do now the rounding that autocast would repeat at every call."""
    if precision == "bf16":
        for linear in module.modules():
            if isinstance(linear, nn.Linear):
                linear.to(torch.bfloat16)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy a host array to the device without waiting for the device's queue."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def normal_rows(seeds: list[int], size: int, device: torch.device) -> Tensor:
    """[len(seeds), size] unit normals; each row depends on its own seed alone."""
    rows = torch.empty(len(seeds), size, device=device)
    generator = torch.Generator(device)
    for row, seed in zip(rows, seeds, strict=True):
        row.normal_(generator=generator.manual_seed(seed))
    return rows
