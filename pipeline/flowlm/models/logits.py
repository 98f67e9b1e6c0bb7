"""An output layer over a large vocabulary that never holds all its logits at once."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from flowlm.compilation import fusable
from flowlm.devices import Precision
from flowlm.models.layers import ALIGNMENT

# Logits in a chunk: on a GPU 1 GB of fp32, enough to fill it. Few positions would make each chunk's
# pass over the weight and its gradient the main cost.
CHUNK_LOGITS = {"cuda": 1 << 28, "cpu": 1 << 24}
MIN_CHUNK_POSITIONS = 512


@fusable(dynamic=True)
def _losses_and_gradients(products: Tensor, bias: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each position's loss, and the gradients of their sum for the products and for the bias."""
    log_probs = (products + bias).log_softmax(-1)  # fp32, as the bias is
    losses = -log_probs.gather(1, targets[:, None])[:, 0]
    probs = log_probs.exp_()
    is_target = torch.arange(len(bias), device=targets.device) == targets[:, None]
    gradient = probs.sub_(is_target.to(torch.uint8))
    return losses, gradient.to(products.dtype), gradient.sum(0)


@fusable(dynamic=True)
def _probabilities(products: Tensor, bias: Tensor, sharpness: Tensor) -> Tensor:
    return (products + bias).mul_(sharpness).softmax(-1).to(products.dtype)


class OutputLayer:
    """Logits `x @ weight.T + bias` for positions x [N, D]. In bf16, only the products are rounded."""

    def __init__(self, weight: Tensor, bias: Tensor, precision: Precision) -> None:
        self._parameters = weight, bias
        vocabulary, width = weight.shape
        # Extra tokens of probability zero align the vocabulary.
        padding = -vocabulary % ALIGNMENT
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self.weight = weight.new_empty(vocabulary + padding, width, dtype=dtype)
        self.weight[:vocabulary] = weight.detach()
        self.weight[vocabulary:] = 0
        self.bias = F.pad(bias.detach(), (0, padding), value=float("-inf"))
        self.chunk = max(MIN_CHUNK_POSITIONS, CHUNK_LOGITS["cuda" if weight.is_cuda else "cpu"] // vocabulary)

    def even_chunk(self, positions: int) -> int:
        """A last chunk of one position would be compiled anew, at some step far into a run."""
        return math.ceil(positions / math.ceil(positions / self.chunk)) if positions else 1

    def products(self, x: Tensor) -> Tensor:
        return x.to(self.weight.dtype) @ self.weight.T

    def cross_entropy(self, x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss, and each position's, which carries no gradient."""
        weight, bias = self._parameters
        return _CrossEntropy.apply(x, weight, bias, targets, self, torch.is_grad_enabled())

    def expectation(self, x: Tensor, columns: slice, temperature: float = 1.0) -> Tensor:
        """softmax(logits / temperature) @ weight[:, columns]. Differentiable in x alone."""
        sharpness = self.bias.new_full((), 1 / temperature)

        def mean(chunk: Tensor) -> Tensor:
            return (
                _probabilities(self.products(chunk), self.bias, sharpness) @ self.weight[:, columns]
            ).float()

        if not len(x):
            return x[:, columns]
        recompute = x.requires_grad and len(x) > self.chunk
        chunks = x.split(self.even_chunk(len(x)))
        return torch.cat([checkpoint(mean, c, use_reentrant=False) if recompute else mean(c) for c in chunks])

    def best(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each position's best token, and its lead over the second."""
        tops = [self.products(chunk).float().add_(self.bias).topk(2) for chunk in x.split(self.chunk)]
        logits = torch.cat([top.values for top in tops])
        return torch.cat([top.indices[:, 0] for top in tops]), logits[:, 0] - logits[:, 1]


class _CrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so nothing is stored or computed twice."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, layer: OutputLayer, train: bool
    ) -> tuple[Tensor, Tensor]:
        losses, x_grad, bias_grad = x.new_empty(len(x)), torch.empty_like(x), torch.zeros_like(layer.bias)
        weight_grad = None
        size = layer.even_chunk(len(x))
        for start in range(0, len(x), size):
            chunk = slice(start, start + size)
            inputs = x[chunk].to(layer.weight.dtype)
            losses[chunk], gradient, for_bias = _losses_and_gradients(
                layer.products(inputs), layer.bias, targets[chunk]
            )
            if train:
                x_grad[chunk] = gradient @ layer.weight
                bias_grad += for_bias
                for_weight = gradient.T @ inputs
                weight_grad = for_weight.float() if weight_grad is None else weight_grad.add_(for_weight)
        if train:
            weight_grad = x.new_zeros(weight.shape) if weight_grad is None else weight_grad
            ctx.gradients = [x_grad, weight_grad[: len(weight)], bias_grad[: len(bias)]]
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # they are scaled in place, so a second backward must fail
        return *(gradient.mul_(scale) for gradient in gradients), None, None, None
