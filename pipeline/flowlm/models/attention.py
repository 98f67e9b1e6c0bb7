"""Unmasked bidirectional attention, by a fused kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Below this length the CPU's bf16 kernel is several times slower than its fp32 one.
_SHORT_ON_CPU = 256


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """q, k, v and the result are [B, L, heads, d]; the result has v's dtype."""
    short_on_cpu = v.device.type == "cpu" and v.shape[1] < _SHORT_ON_CPU
    dtype = torch.float32 if short_on_cpu else v.dtype
    with torch.autocast(v.device.type, enabled=False):
        heads_first = [x.to(dtype).transpose(1, 2) for x in (q, k, v)]
        return F.scaled_dot_product_attention(*heads_first).transpose(1, 2).to(v.dtype)  # type: ignore[arg-type]
