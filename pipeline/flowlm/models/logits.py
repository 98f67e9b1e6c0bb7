"""Cross-entropy and argmax over a large vocabulary, never holding all the logits at once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flowlm.compilation import fusable
from flowlm.models.layers import ALIGNMENT

# 1,769 positions of Qwen3's vocabulary: large enough to fill a GPU, 1 GB in fp32.
CHUNK_LOGITS = 1 << 28


def _aligned(weight: Tensor, bias: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The [V, D] weight in `dtype`, with extra tokens of probability zero to align V."""
    vocabulary, width = weight.shape
    padding = -vocabulary % ALIGNMENT
    padded = weight.new_empty(vocabulary + padding, width, dtype=dtype)
    padded[:vocabulary] = weight
    padded[vocabulary:] = 0
    return padded, F.pad(bias, (0, padding), value=float("-inf"))


def _chunks(positions: int, vocabulary: int) -> list[slice]:
    size = max(1, CHUNK_LOGITS // vocabulary)
    return [slice(start, start + size) for start in range(0, positions, size)]


@fusable(dynamic=True)
def _loss_and_gradient(products: Tensor, bias: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss, and its gradients for the products and for the bias."""
    log_probs = (products + bias).log_softmax(-1)  # fp32, as the bias is
    loss = -log_probs.gather(1, targets[:, None]).sum()
    probs = log_probs.exp_()
    is_target = torch.arange(len(bias), device=targets.device) == targets[:, None]
    gradient = probs.sub_(is_target.to(torch.uint8))
    return loss, gradient.to(products.dtype), gradient.sum(0)


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so nothing is stored or computed twice."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, dtype: torch.dtype, train: bool
    ) -> Tensor:
        vocabulary = len(weight)
        weight, bias = _aligned(weight, bias, dtype)
        total, x_grad, bias_grad = x.new_zeros(()), torch.zeros_like(x), torch.zeros_like(bias)
        weight_grad = None
        for chunk in _chunks(len(x), len(weight)):
            inputs = x[chunk].to(dtype)
            loss, gradient, for_bias = _loss_and_gradient(inputs @ weight.T, bias, targets[chunk])
            total += loss
            if train:
                x_grad[chunk] = gradient @ weight
                bias_grad += for_bias
                for_weight = gradient.T @ inputs
                weight_grad = for_weight.float() if weight_grad is None else weight_grad.add_(for_weight)
        if train:
            weight_grad = x.new_zeros(weight.shape) if weight_grad is None else weight_grad
            ctx.gradients = [x_grad, weight_grad[:vocabulary], bias_grad[:vocabulary]]
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # they are scaled in place, so a second backward must fail
        return *(gradient.mul_(scale) for gradient in gradients), None, None, None


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, dtype: torch.dtype
) -> Tensor:
    """The sum over positions of the loss of `x @ weight.T + bias`. Only the product is in `dtype`."""
    return _LinearCrossEntropy.apply(x, weight, bias, targets, dtype, torch.is_grad_enabled())


def linear_top2(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """For each of the positions [N, D]: the best token, and its lead over the second."""
    weight, bias = _aligned(weight, bias, x.dtype)
    best = [F.linear(x[chunk], weight, bias).topk(2) for chunk in _chunks(len(x), len(weight))]
    logits = torch.cat([top.values for top in best])
    return torch.cat([top.indices[:, 0] for top in best]), logits[:, 0] - logits[:, 1]
