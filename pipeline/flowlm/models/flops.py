"""Work in matrix products and attention, at two operations to a multiply-add."""

from typing import TypeVar

import numpy as np
from torch import nn

from flowlm.models.elf import ElfShape
from flowlm.models.langflow import LangFlowShape

Length = TypeVar("Length", float, np.ndarray)


def linear_flops(module: nn.Module) -> int:
    """For one position through each of the module's linear layers."""
    return sum(2 * m.in_features * m.out_features for m in module.modules() if isinstance(m, nn.Linear))


def elf_pass_flops(shape: ElfShape, canvas: Length) -> tuple[Length, Length]:
    """Each row's forward and backward work, from the latents to the clean prediction."""
    length = canvas + shape.condition_tokens + bool(shape.reg_width)
    blocks = 2 * length * shape.depth * shape.width * (4 * shape.width + 3 * shape.mlp_width)
    attention = 4 * length**2 * shape.width * shape.depth
    narrowing = 4 * canvas * shape.latent_width * shape.bottleneck  # its inputs need no gradient
    projections = 2 * canvas * shape.width * (shape.bottleneck + shape.latent_width)
    forward = blocks + attention + narrowing + projections
    return forward, 2 * (blocks + projections) + 2.5 * attention + narrowing


def langflow_pass_flops(shape: LangFlowShape, canvas: int) -> tuple[float, float]:
    """One row's work for the self-conditioning estimate, and for the trained pass with its backward."""
    width = shape.width
    linears = 2 * canvas * width * (2 * width + shape.depth * (4 * width + 2 * int(width * shape.mlp_ratio)))
    attention = 4 * canvas**2 * width * shape.depth
    logits = 4 * canvas * width * shape.vocabulary
    return linears + attention + 1.5 * logits, 3 * (linears + logits) + 3.5 * attention
