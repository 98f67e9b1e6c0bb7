"""The LangFlow network: a DiT that reads noised token embeddings and predicts the tokens."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from flowlm.compilation import fusable
from flowlm.devices import Precision, autocast
from flowlm.models.attention import attend
from flowlm.models.layers import ScalarEmbedding, rotate, rotation
from flowlm.models.logits import OutputLayer
from flowlm.models.sizes import TransformerSize

_SMALLEST = 1e-3  # of the schedule's scale and entropy


class LangFlowSize(TransformerSize):
    condition_width: PositiveInt = 128
    dropout: float = Field(default=0.1, ge=0, lt=1)


class LangFlowShape(LangFlowSize):
    vocabulary: PositiveInt


def _zeroed(linear: nn.Linear) -> nn.Linear:
    for parameter in linear.parameters():
        nn.init.zeros_(parameter)
    return linear


class DitBlock(nn.Module):
    """adaLN-Zero. The residual stream stays fp32 under autocast."""

    def __init__(self, shape: LangFlowShape) -> None:
        super().__init__()
        width, hidden = shape.width, int(shape.width * shape.mlp_ratio)
        self.heads, self.dropout = shape.heads, shape.dropout
        self.modulation = _zeroed(nn.Linear(shape.condition_width, 6 * width))
        self.attention_norm = nn.LayerNorm(width, bias=False)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width, bias=False)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU("tanh"), nn.Linear(hidden, width))

    def forward(self, x: Tensor, condition: Tensor, rope: Tensor) -> Tensor:
        # A rank with no row for a pass still calls each block, since ZeRO-3 gathers weights on the call.
        return self._transform(x, condition, rope) if len(x) else x

    @fusable()
    def _transform(self, x: Tensor, condition: Tensor, rope: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = (
            self.modulation(condition).float().chunk(6, dim=-1)
        )
        normed = torch.addcmul(shift, self.attention_norm(x), 1 + scale)
        q, k, v = self.qkv(normed).unflatten(-1, (3, self.heads, -1)).unbind(2)
        attended = self.attention_out(attend(rotate(q, rope), rotate(k, rope), v).flatten(2))
        x = x + gate * F.dropout(attended, self.dropout, self.training)
        mixed = self.mlp(torch.addcmul(mlp_shift, self.mlp_norm(x), 1 + mlp_scale))
        return x + mlp_gate * F.dropout(mixed, self.dropout, self.training)


class Tokens(NamedTuple):
    """The vocabulary's weights, worked out once for any number of passes."""

    table: Tensor  # [V, H], each embedding of length sqrt(H)
    layer: OutputLayer  # over [W, E]: the network's logits and the analytic bias are one product

    def mean_embedding(self, features: Tensor, temperature: float = 1.0) -> Tensor:
        """The clean prediction [B, L, H] for features [B, L, 2H]."""
        width = self.table.shape[1]
        mean = self.layer.expectation(features.flatten(0, 1), slice(width, None), temperature)
        return mean.view(*features.shape[:2], width)


class TokenWeights(nn.Module):
    def __init__(self, shape: LangFlowShape) -> None:
        super().__init__()
        bound = shape.width**-0.5
        self.embedding = nn.Parameter(torch.empty(shape.vocabulary, shape.width).uniform_(-bound, bound))
        self.out = nn.Parameter(torch.zeros(shape.vocabulary, shape.width))
        self.out_bias = nn.Parameter(torch.zeros(shape.vocabulary))

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """New tensors, since under ZeRO-3 the parameters are whole only inside this call."""
        table = F.normalize(self.embedding, dim=-1) * self.embedding.shape[1] ** 0.5
        return table, torch.cat([self.out, table], dim=1), self.out_bias.clone()


class LearnedGumbel(nn.Module):
    """The location, scale and final entropy of the curve that is fitted to the loss against gamma."""

    def __init__(self) -> None:
        super().__init__()
        self.values = nn.Parameter(torch.ones(3))

    def forward(self) -> Tensor:
        # Reflected at zero and not clamped there, where the gradient would vanish for good.
        return torch.cat([self.values[:1], self.values[1:].abs().clamp(min=_SMALLEST)])


class LangFlowNetwork(nn.Module):
    def __init__(self, shape: LangFlowShape, precision: Precision, recompute_blocks: bool = False) -> None:
        super().__init__()
        self.shape, self.precision, self.recompute_blocks = shape, precision, recompute_blocks
        self.token_weights = TokenWeights(shape)
        self.gumbel = LearnedGumbel()
        self.noise_level = ScalarEmbedding(shape.condition_width)
        self.self_cond = _zeroed(nn.Linear(2 * shape.width, shape.width, bias=False))
        self.blocks = nn.ModuleList(DitBlock(shape) for _ in range(shape.depth))
        self.out_modulation = _zeroed(nn.Linear(shape.condition_width, 2 * shape.width))
        self.out_norm = nn.LayerNorm(shape.width, bias=False)

    def tokens(self) -> Tokens:
        table, weight, bias = self.token_weights()
        return Tokens(table, OutputLayer(weight, bias, self.precision))

    def forward(self, z: Tensor, self_cond: Tensor, gamma: Tensor, bias_ramp: float = 1.0) -> Tensor:
        """Features [B, L, 2H]. Times [W, E] they are the logits, h W^T + ramp (alpha / sigma^2) z E^T."""
        condition = F.silu(self.noise_level(gamma))[:, None]
        rope = rotation(torch.arange(z.shape[1], device=z.device), self.shape.width // self.shape.heads)
        recompute = self.recompute_blocks and torch.is_grad_enabled()
        with autocast(z.device, self.precision):
            x = z + self.self_cond(torch.cat([z, self_cond], dim=-1))
            for block in self.blocks:
                x = (
                    checkpoint(block, x, condition, rope, use_reentrant=False)
                    if recompute
                    else block(x, condition, rope)
                )
        shift, scale = self.out_modulation(condition).chunk(2, dim=-1)
        evidence = bias_ramp * torch.sigmoid(-gamma).sqrt() / torch.sigmoid(gamma)
        return torch.cat(
            [torch.addcmul(shift, self.out_norm(x), 1 + scale), z * evidence[:, None, None]], dim=-1
        )
