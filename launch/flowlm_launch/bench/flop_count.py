"""Counting matrix products and attention as they run: two operations to a multiply-add."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from flowlm.models.attention import attending_with


def _attention(q: torch.Size, k: torch.Size, *_: Any, **__: Any) -> int:
    return 4 * q.numel() * k[-2]


def _attention_backward(_gradient: torch.Size, q: torch.Size, k: torch.Size, *_: Any, **__: Any) -> float:
    return 2.5 * _attention(q, k)


def counted_flops(work: Callable[[], object], on_gpu: bool = False) -> float:
    """torch has formulas for a GPU's attention kernels, and none for the CPU's."""
    on_cpu = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
    }
    # Any of torch's own kernels will do; flash-attn's have no formula.
    known = attending_with("efficient" if on_gpu else "auto")
    with known, FlopCounterMode(display=False, custom_mapping=on_cpu) as counter:
        work()
    return counter.get_total_flops()
