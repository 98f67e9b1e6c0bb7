"""The ELF network: one transformer that denoises latents and, in its other mode, decodes them to tokens."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from flowlm.devices import Precision, autocast
from flowlm.models.layers import NORM_EPS, Block, ScalarEmbedding, rotation, xavier_linears
from flowlm.models.logits import OutputLayer
from flowlm.models.sizes import TransformerSize


class ElfSize(TransformerSize):
    bottleneck: PositiveInt = 128
    time_tokens: PositiveInt = 4
    guidance_tokens: PositiveInt = 4
    mode_tokens: PositiveInt = 4
    learnable_tokens: NonNegativeInt = 0  # with no input and no loss: the control for REG
    restrict_vocabulary: bool = False

    @property
    def mlp_width(self) -> int:
        return int(int(self.width * self.mlp_ratio) * 2 / 3)

    @property
    def condition_tokens(self) -> int:
        return self.time_tokens + self.guidance_tokens + self.mode_tokens + self.learnable_tokens


class ElfShape(ElfSize):
    """A size, plus what the data and the frozen models decide."""

    latent_width: PositiveInt
    reg_width: PositiveInt | None
    vocabulary: PositiveInt
    head_tokens: list[int] | None = None  # the ids that a restricted head can emit


class Latents(NamedTuple):
    text: Tensor  # [B, S, D]
    reg: Tensor | None  # [B, T]

    def rows(self, index: Tensor) -> "Latents":
        return Latents(self.text[index], None if self.reg is None else self.reg[index])


class Conditioning(nn.Module):
    """The tokens that lead the sequence: time, guidance scale, mode."""

    def __init__(self, shape: ElfShape) -> None:
        super().__init__()
        self.time = ScalarEmbedding(shape.width)
        self.guidance = ScalarEmbedding(shape.width)
        # Three dimensions, so that they take Adam and not Muon.
        self.time_tokens = nn.Parameter(torch.empty(1, shape.time_tokens, shape.width))
        self.guidance_tokens = nn.Parameter(torch.empty(1, shape.guidance_tokens, shape.width))
        self.mode_tokens = nn.Parameter(torch.empty(1, shape.mode_tokens, shape.width))
        count = shape.learnable_tokens
        self.learnable_tokens = nn.Parameter(torch.empty(1, count, shape.width)) if count else None

    def forward(self, t: Tensor, w: Tensor, is_decoding: Tensor) -> Tensor:
        time = self.time_tokens + self.time(t)[:, None]
        guidance = self.guidance_tokens + self.guidance(w)[:, None]
        learnable = [] if self.learnable_tokens is None else [self.learnable_tokens.expand(len(t), -1, -1)]
        return torch.cat([time, guidance, self.mode_tokens * is_decoding[:, None, None], *learnable], dim=1)


class InputProjection(nn.Module):
    """[noisy, self-conditioning] -> D -> bottleneck -> width, for REG (first) and the text."""

    def __init__(self, shape: ElfShape) -> None:
        super().__init__()
        latent = shape.latent_width
        self.reg = nn.Linear(shape.reg_width, latent, bias=False) if shape.reg_width else None
        self.mix = nn.Parameter(nn.init.xavier_uniform_(torch.empty(latent, 2 * latent)))
        self.mix_bias = nn.Parameter(torch.zeros(latent))
        self.narrow = nn.Parameter(nn.init.xavier_uniform_(torch.empty(shape.bottleneck, latent)))
        self.widen = nn.Linear(shape.bottleneck, shape.width)

    def forward(self, noisy: Latents, self_cond: Latents) -> Tensor:
        # No activation parts `mix` from `narrow`: multiplying them first saves D / bottleneck times the work.
        for_noisy, for_self_cond = (self.narrow @ self.mix).chunk(2, dim=1)
        bias = self.narrow @ self.mix_bias

        def narrowed(z: Tensor, estimate: Tensor) -> Tensor:
            return F.linear(z, for_noisy, bias) + F.linear(estimate, for_self_cond)

        x = narrowed(noisy.text, self_cond.text)
        if self.reg is not None and noisy.reg is not None:
            x = torch.cat([narrowed(self.reg(noisy.reg), self.reg(self_cond.reg))[:, None], x], dim=1)
        return self.widen(x)


class CleanHead(nn.Module):
    """The last block's output as a prediction of the clean latents."""

    def __init__(self, shape: ElfShape) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(shape.width, eps=NORM_EPS)
        self.linear = nn.Linear(shape.width, shape.latent_width)
        self.reg = nn.Linear(shape.latent_width, shape.reg_width, bias=False) if shape.reg_width else None

    def forward(self, text: Tensor, reg: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.reg is not None and reg is not None:
            reg = self.reg(self.linear(self.norm(reg)))
        return self.linear(self.norm(text)), reg


class TokenHead(nn.Module):
    """The last block's output, [N, width], as tokens."""

    token_of_class: Tensor
    class_of_token: Tensor

    def __init__(self, shape: ElfShape) -> None:
        super().__init__()
        with torch.device("cpu"):  # not part of the weights, so they must be real in a meta model too
            tokens = torch.tensor(shape.head_tokens) if shape.head_tokens else torch.arange(shape.vocabulary)
            classes = torch.full((shape.vocabulary,), -1).index_put((tokens,), torch.arange(len(tokens)))
        self.register_buffer("token_of_class", tokens, persistent=False)
        self.register_buffer("class_of_token", classes, persistent=False)
        self.hidden = nn.Linear(shape.width, shape.latent_width)
        self.out = nn.Linear(shape.latent_width, len(tokens))

    def features(self, x: Tensor) -> Tensor:
        return F.gelu(self.hidden(x), approximate="tanh")

    def layer(self, precision: Precision) -> OutputLayer:
        return OutputLayer(self.out.weight, self.out.bias, precision)

    def forward(self, x: Tensor, ids: Tensor, precision: Precision) -> Tensor:
        """The summed cross-entropy of `ids`."""
        return self.layer(precision).cross_entropy(self.features(x), self.class_of_token[ids])[0]

    def best(self, x: Tensor, layer: OutputLayer) -> tuple[Tensor, Tensor]:
        """The most likely ids, and their logits' lead over the next."""
        classes, margins = layer.best(self.features(x))
        return self.token_of_class[classes], margins


class Hidden(NamedTuple):
    last: Latents  # the last block's output at the text and REG positions
    tapped: Tensor | None  # [B, S] or [B, 1 + S] (REG first) states after the block asked for


class ElfNetwork(nn.Module):
    """Only the blocks run under autocast; the projections around them stay fp32, as in the paper."""

    def __init__(self, shape: ElfShape, precision: Precision, recompute_blocks: bool = False) -> None:
        super().__init__()
        self.shape, self.precision, self.recompute_blocks = shape, precision, recompute_blocks
        self.conditioning = Conditioning(shape)
        self.input = InputProjection(shape)
        self.blocks = nn.ModuleList(
            Block(shape.width, shape.heads, shape.mlp_width) for _ in range(shape.depth)
        )
        self.clean_head = CleanHead(shape)
        self.token_head = TokenHead(shape)

        xavier_linears(self)
        for parameter in self.conditioning.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)
        nn.init.zeros_(self.clean_head.linear.weight)

    def forward(
        self,
        noisy: Latents,
        self_cond: Latents,
        t: Tensor,
        w: Tensor,
        is_decoding: Tensor,
        tap: int | None = None,
    ) -> Hidden:
        """t, w and is_decoding are [B]. Without `noisy.reg`, REG's slot is left out of the sequence."""
        x = torch.cat([self.conditioning(t, w, is_decoding), self.input(noisy, self_cond)], dim=1)
        first_slot, first_text = self.shape.condition_tokens, x.shape[1] - noisy.text.shape[1]
        # Everything before the text shares position 0, which is not rotated.
        positions = (torch.arange(x.shape[1], device=x.device) - first_text).clamp(min=0)
        rope = rotation(positions, self.shape.width // self.shape.heads)
        recompute = self.recompute_blocks and torch.is_grad_enabled()
        tapped = None
        with autocast(x.device, self.precision):
            for depth, block in enumerate(self.blocks, start=1):
                x = checkpoint(block, x, rope, use_reentrant=False) if recompute else block(x, rope)
                if depth == tap:
                    tapped = x[:, first_slot:]
        return Hidden(Latents(x[:, first_text:], None if noisy.reg is None else x[:, first_slot]), tapped)

    def predict(self, hidden: Hidden) -> Latents:
        return Latents(*self.clean_head(*hidden.last))
