"""Unmasked bidirectional attention, by the fastest fused kernel at hand."""

import functools
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flowlm.compilation import settled_while_compiling
from flowlm.devices import Precision, adopt_device, seconds_of
from flowlm.errors import FlowlmError, first_line

try:
    from flash_attn import flash_attn_func
except ImportError:  # also raised by a build for another torch
    flash_attn_func = None

AttentionChoice = Literal["auto", "flash-attn", "cudnn", "flash", "efficient"]

_SDPA = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# Below this length the CPU's bf16 kernel is several times slower than its fp32 one.
_SHORT_ON_CPU = 256
_HEAD_ALIGNMENT = 8  # GPU kernels refuse other widths, such as ELF-M's 66
_TIMED_POSITIONS = 16_384
_NEAR_TIE = 1.05  # goes to the first in _SDPA, so that ranks and restarts choose alike

_choice: AttentionChoice = "auto"


def _run(backend: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    width = v.shape[-1]
    if padding := -width % _HEAD_ALIGNMENT:
        q, k, v = (F.pad(x, (0, padding)) for x in (q, k, v))
    scale = width**-0.5
    if backend == "flash-attn":
        return flash_attn_func(q, k, v, softmax_scale=scale)[..., :width]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if backend in _SDPA:
        with sdpa_kernel(_SDPA[backend]):
            result = F.scaled_dot_product_attention(q, k, v, scale=scale)
    else:
        result = F.scaled_dot_product_attention(q, k, v, scale=scale)
    return result.transpose(1, 2)[..., :width]


def _trial_seconds(backend: str, device: torch.device, dtype: torch.dtype, shape: tuple[int, ...]) -> float:
    """Forward and backward on [B, L, heads, d]. Raises RuntimeError if the backend cannot."""

    def trial() -> float:
        adopt_device(device)
        generator = torch.Generator(device).manual_seed(0)
        q, k, v, gradient = (
            torch.randn(shape, device=device, dtype=dtype, generator=generator, requires_grad=True)
            for _ in range(4)
        )

        def both_ways() -> None:
            torch.autograd.grad(_run(backend, q, k, v), (q, k, v), gradient)

        both_ways()
        return min(seconds_of(both_ways, device, repeats=4) for _ in range(3)) / 4

    # A new thread is outside the caller's tracing, gradient mode and activation checkpointing.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(1) as thread:
        return thread.submit(trial).result()


@functools.cache
def backend_seconds(device: torch.device, dtype: torch.dtype, *row_shape: int) -> dict[str, float]:
    """Each backend that can attend over rows [L, heads, d], with its time for one."""
    rows = max(1, _TIMED_POSITIONS // row_shape[0]) if device.type == "cuda" else 1
    seconds = {}
    for backend in (*(["flash-attn"] if flash_attn_func else []), *_SDPA):
        try:
            seconds[backend] = _trial_seconds(backend, device, dtype, (rows, *row_shape)) / rows
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            continue
    return seconds


def preferred(seconds: dict[str, float]) -> str:
    if "flash-attn" in seconds:
        return "flash-attn"
    return next((name for name, s in seconds.items() if s <= _NEAR_TIE * min(seconds.values())), "default")


@settled_while_compiling
def _backend_for(choice: str, device: torch.device, dtype: torch.dtype, *row_shape: int) -> str:
    if dtype == torch.float32 or (choice == "auto" and device.type != "cuda"):
        return "default"  # torch has only one fused kernel for these
    return preferred(backend_seconds(device, dtype, *row_shape)) if choice == "auto" else choice


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """q, k, v and the result are [B, L, heads, d]; the result has v's dtype."""
    _, length, heads, width = v.shape
    dtype = torch.float32 if v.device.type == "cpu" and length < _SHORT_ON_CPU else v.dtype
    backend = _backend_for(_choice, v.device, dtype, length, heads, width)
    with torch.autocast(v.device.type, enabled=False):
        return _run(backend, q.to(dtype), k.to(dtype), v.to(dtype)).to(v.dtype)


def check_attention(key: str, choice: AttentionChoice, device: torch.device, precision: Precision) -> None:
    if choice == "auto":
        return
    if choice == "flash-attn" and flash_attn_func is None:
        raise FlowlmError(f"{key}: flash-attn is not installed for this torch; install it or set {key}=auto")
    try:
        _trial_seconds(
            choice, device, torch.bfloat16 if precision == "bf16" else torch.float32, (1, 128, 2, 64)
        )
    except RuntimeError as error:
        raise FlowlmError(
            f"{key}: {choice} does not run on {device.type} in {precision} ({first_line(error)}); "
            f"set {key}=auto"
        ) from error


@contextmanager
def attending_with(choice: AttentionChoice) -> Iterator[None]:
    """Process-wide, because autograd's own threads recompute checkpointed blocks."""
    global _choice
    before, _choice = _choice, choice
    try:
        yield
    finally:
        _choice = before
