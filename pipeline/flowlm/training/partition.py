"""Which part of each parameter a rank's flat shard holds."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Piece(NamedTuple):
    name: str
    start: int  # in the flattened parameter
    size: int
    offset: int  # in the shard

    def of_shard(self, shard: Tensor) -> Tensor:
        return shard[self.offset : self.offset + self.size]

    def of_whole(self, whole: Tensor) -> Tensor:
        return whole.view(-1)[self.start : self.start + self.size]


@dataclass(frozen=True)
class Partition:
    """Under ZeRO 0 there is one shard, of which every rank has a copy."""

    shapes: dict[str, tuple[int, ...]]
    shards: list[list[Piece]]
    index: int  # of this rank's shard

    @property
    def pieces(self) -> list[Piece]:
        return self.shards[self.index]

    def assemble(self, shard: Tensor) -> dict[str, Tensor]:
        """Whole tensors by name, on every rank."""
        wholes = {name: shard.new_zeros(shape) for name, shape in self.shapes.items()}
        with torch.no_grad():
            for piece in self.pieces:
                piece.of_whole(wholes[piece.name]).copy_(piece.of_shard(shard))
        if len(self.shards) > 1:
            for whole in wholes.values():
                dist.all_reduce(whole)
        return wholes
