"""Muon's Newton-Schulz step, for matrices that ZeRO has cut into pieces."""

import itertools
import math
from collections import Counter

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from flowlm.training.partition import Partition, Piece

_COEFFICIENTS = 3.4445, -4.775, 2.0315
BATCH_ELEMENTS = 1 << 27  # bounds the temporaries when equal shapes are stacked


def newton_schulz(matrices: Tensor, iterations: int, dtype: torch.dtype) -> Tensor:
    """Muon's updates for the momenta [k, outputs, inputs]."""
    outputs, inputs = matrices.shape[1:]
    x = matrices.mT if outputs > inputs else matrices
    long_side = x.shape[2]
    x = (x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-8)).to(dtype)
    if long_side % 8:
        x = F.pad(x, (0, -long_side % 8))  # zero columns stay zero, and keep tensor cores in use
    a, b, c = _COEFFICIENTS
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    x = x[..., :long_side].float().mul_(math.sqrt(max(1, outputs / inputs)))
    return x.mT if outputs > inputs else x


def newton_schulz_flops(shape: tuple[int, ...]) -> int:
    """For one iteration on one matrix."""
    return 2 * min(shape) ** 2 * (2 * max(shape) + min(shape))


def balanced_owners(shapes: dict[str, tuple[int, ...]], ranks: int) -> dict[str, int]:
    """Give each matrix, the costliest first, to the rank with the least work so far."""
    costs = {name: newton_schulz_flops(shape) for name, shape in shapes.items()}
    loads, owners = [0] * ranks, {}
    for name in sorted(costs, key=lambda name: -costs[name]):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += costs[name]
    return owners


class Orthogonalizer:
    """Each matrix is sent to one rank, orthogonalised there once, and sent back: two all-to-alls a step."""

    def __init__(self, partition: Partition, names: list[str], iterations: int, dtype: torch.dtype) -> None:
        self._iterations, self._dtype = iterations, dtype
        shapes, ranks, me = partition.shapes, len(partition.shards), partition.index
        owners = balanced_owners({name: shapes[name] for name in names}, ranks)
        # Pieces travel in order of owner, and an owner lays equal shapes side by side.
        routes = [
            sorted((p for p in shard if p.name in owners), key=lambda p: (owners[p.name], shapes[p.name], p))
            for shard in partition.shards
        ]
        self._sent = routes[me]
        self._sent_sizes = [sum(p.size for p in self._sent if owners[p.name] == r) for r in range(ranks)]
        arriving = [[p for p in route if owners[p.name] == me] for route in routes]
        self._received_sizes = [sum(p.size for p in pieces) for pieces in arriving]
        self._received = list(itertools.chain(*arriving))
        self._assembled = sorted(self._received, key=lambda p: (shapes[p.name], p))
        self._stacks = Counter(sorted(shapes[name] for name in names if owners[name] == me))

    def _exchange(self, flat: Tensor, sizes_out: list[int], sizes_in: list[int]) -> Tensor:
        received = flat.new_empty(sum(sizes_in))
        dist.all_to_all_single(received, flat, sizes_in, sizes_out)
        return received

    def __call__(self, shard: Tensor) -> None:
        """Replace the matrices' pieces in `shard` by those of their updates."""
        is_cut = len(self._sent_sizes) > 1
        pieces = [piece.of_shard(shard) for piece in self._sent]
        flat = torch.cat([shard[:0], *pieces])
        if is_cut:
            flat = self._exchange(flat, self._sent_sizes, self._received_sizes)
            flat = _reorder(flat, self._received, self._assembled)

        sizes = [count * math.prod(shape) for shape, count in self._stacks.items()]
        for shape, stack in zip(self._stacks, flat.split(sizes), strict=True):
            for batch in stack.view(-1, *shape).split(max(1, BATCH_ELEMENTS // math.prod(shape))):
                batch.copy_(newton_schulz(batch, self._iterations, self._dtype))

        if is_cut:
            flat = _reorder(flat, self._assembled, self._received)
            flat = self._exchange(flat, self._received_sizes, self._sent_sizes)
        if pieces:
            torch._foreach_copy_(pieces, list(flat.split([piece.size for piece in self._sent])))


def _reorder(flat: Tensor, order: list[Piece], new_order: list[Piece]) -> Tensor:
    parts = dict(zip(order, flat.split([piece.size for piece in order]), strict=True))
    return torch.cat([flat[:0], *(parts[piece] for piece in new_order)])
