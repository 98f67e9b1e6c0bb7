"""Transformer parts: rotary positions, scalar embeddings and ELF's block."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flowlm.compilation import fusable
from flowlm.models.attention import attend

NORM_EPS = 1e-6
# Tensor cores are slow on other widths, such as ELF-L's SwiGLU (3413) or Qwen3's vocabulary.
ALIGNMENT = 32


def _frequencies(count: int, device: torch.device) -> Tensor:
    return torch.exp(torch.arange(count, device=device) * (-math.log(10_000) / count))


def rotation(positions: Tensor, head_width: int) -> Tensor:
    """RoPE's cosines and sines, [2, L, 1, head_width / 2]."""
    angles = positions[:, None, None] * _frequencies(head_width // 2, positions.device)
    return torch.stack([angles.cos(), angles.sin()])


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Rotate channel i of each head with channel i + d/2. x is [B, L, heads, d]."""
    cos, sin = rope
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class ScalarEmbedding(nn.Module):
    """A time or guidance scale, [B], as a vector, [B, width]."""

    WAVES = 128

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(2 * self.WAVES, width)
        self.out = nn.Linear(width, width)

    def forward(self, value: Tensor) -> Tensor:
        angles = value[:, None] * _frequencies(self.WAVES, value.device)
        return self.out(F.silu(self.hidden(torch.cat([angles.cos(), angles.sin()], dim=-1))))


class SwiGlu(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.hidden = hidden
        self.gate_and_up = nn.Linear(width, 2 * hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = self.gate_and_up.weight
        bias: Tensor = self.gate_and_up.bias
        down: Tensor = self.down.weight
        # Zeros are added at each use, so the parameters, and Muon's view of them, keep their true shapes.
        if padding := -self.hidden % ALIGNMENT:
            weight = F.pad(weight.unflatten(0, (2, -1)), (0, 0, 0, padding)).flatten(0, 1)
            bias = F.pad(bias.unflatten(0, (2, -1)), (0, padding)).flatten()
            down = F.pad(down, (0, padding))
        gate, up = F.linear(x, weight, bias).chunk(2, dim=-1)
        return F.linear(F.silu(gate) * up, down, self.down.bias)


class Block(nn.Module):
    """Pre-norm attention and SwiGLU. The residual stream stays fp32 under autocast."""

    def __init__(self, width: int, heads: int, mlp_width: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.RMSNorm(width, eps=NORM_EPS)
        self.qkv = nn.Linear(width, 3 * width)
        self.q_norm = nn.RMSNorm(width // heads, eps=NORM_EPS)
        self.k_norm = nn.RMSNorm(width // heads, eps=NORM_EPS)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.RMSNorm(width, eps=NORM_EPS)
        self.mlp = SwiGlu(width, mlp_width)

    def forward(self, x: Tensor, rope: Tensor) -> Tensor:
        # A rank with no row for a pass still calls each block, since ZeRO-3 gathers weights on the call.
        return self._transform(x, rope) if len(x) else x

    @fusable()
    def _transform(self, x: Tensor, rope: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q, k = rotate(self.q_norm(q.float()), rope), rotate(self.k_norm(k.float()), rope)
        x = x + self.attention_out(attend(q, k, v).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


def xavier_linears(module: nn.Module) -> None:
    for linear in module.modules():
        if isinstance(linear, nn.Linear):
            nn.init.xavier_uniform_(linear.weight)
            if linear.bias is not None:
                nn.init.zeros_(linear.bias)
