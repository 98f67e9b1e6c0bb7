"""DeepSpeed. This is the only module that imports it or reads its internals."""

import logging
import math
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from flowlm.data.batches import Batch
from flowlm.errors import FlowlmError
from flowlm.methods.interface import Method, Term, objective
from flowlm.training.optimizer import ShardedOptimizer
from flowlm.training.partition import Partition, Piece
from flowlm.training.ranks import Ranks

# Other releases lay shards out differently, and some lost gradients under ZeRO 2 without a word.
TESTED_VERSION = "0.20.4"
BUCKET_ELEMENTS = 1 << 26
PREFETCHED_SHARE = 1 / 16  # of the weights, under stage 3
# The blocks share compiled GPU kernels, which assume that a weight starts on a 16-byte boundary if it did in
# the first block. In a flat buffer that takes padding: ELF-L has biases of 6,826 elements.
_ALIGNED_ELEMENTS = 4


def _import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    os.environ.setdefault("LOCAL_RANK", "0")
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    import deepspeed

    if deepspeed.__version__.split("+")[0] != TESTED_VERSION:
        raise FlowlmError(f"flowlm needs deepspeed {TESTED_VERSION}, not {deepspeed.__version__}")
    # Otherwise it spends minutes compiling a shared-memory all-reduce for CPUs.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def _settings(stage: int, clip: float | None, elements: int, on_gpu: bool) -> dict[str, Any]:
    """DeepSpeed sees an fp32 model: the networks apply autocast themselves, so gradients stay fp32."""
    bucket = min(elements, BUCKET_ELEMENTS)
    return {
        "train_micro_batch_size_per_gpu": 1,  # only used for its own counters
        "gradient_accumulation_steps": 2,  # any number above 1: `Engine.backward` says where a step ends
        "gradient_clipping": clip or math.inf,  # at 0, stage 0 would not measure the norm
        "zero_allow_untested_optimizer": True,
        "timers": {"throughput": {"enabled": False}},  # it waits for the GPU at every micro-batch
        "zero_optimization": {
            "stage": stage,
            "overlap_comm": on_gpu,
            "parameter_alignment": True,
            "reduce_bucket_size": bucket,
            "sub_group_size": 10**15,  # one flat shard
            # By default stage 3 would keep a model under a billion parameters gathered all the time.
            "stage3_max_reuse_distance": 0,
            "stage3_prefetch_bucket_size": int(elements * PREFETCHED_SHARE),
            "stage3_param_persistence_threshold": min(elements // 1000, 100_000),
        },
    }


def _shard_of(engine: Any, stage: int, names: Mapping[Any, str], ranks: Ranks) -> tuple[Tensor, list[Piece]]:
    """This rank's flat fp32 weights, and where each parameter lies in them."""
    zero, pieces, offset = engine.optimizer, [], 0
    if stage == 0:
        parameters = zero.param_groups[0]["params"]
        for parameter in parameters:
            pieces.append(Piece(names[parameter], 0, parameter.numel(), offset))
            offset += parameter.numel() + -parameter.numel() % _ALIGNED_ELEMENTS
        flat = parameters[0].new_zeros(offset)
        for parameter, piece in zip(parameters, pieces, strict=True):
            parameter.data = piece.of_shard(flat).view_as(parameter).copy_(parameter.detach())
        return flat, pieces
    if stage == 3:
        (parameters,) = zero.fp16_groups
        for parameter in parameters:
            share = parameter.partition_numel()
            if (size := min(share, parameter.ds_numel - ranks.rank * share)) > 0:
                pieces.append(Piece(names[parameter], ranks.rank * share, size, offset))
            offset += share
        return zero.fp32_partitioned_groups_flat[0], pieces
    for parameter in zero.bit16_groups[0]:
        if (mapping := parameter._hp_mapping) is not None:
            inside, placed = mapping.lp_fragment_address, mapping.hp_fragment_address
            pieces.append(Piece(names[parameter], inside.start, inside.numel, placed.start))
    return zero.single_partition_of_fp32_groups[0], pieces


class Engine:
    """Call `backward` then `advance` for each micro-batch; a step's last `advance` updates the weights."""

    def __init__(self, method: Method, optimizer: ShardedOptimizer, stage: int, ranks: Ranks) -> None:
        deepspeed = _import_deepspeed(ranks.device)
        if stage == 3 and ranks.count == 1 and ranks.device.type == "cuda":
            stage = 1  # there is nothing to shard, and stage 3 would then leave the weights unaligned
        self.method, self.optimizer, self._stage, self._ranks = method, optimizer, stage, ranks
        self.gradient_norm = math.nan  # of the last step, before clipping; not finite if it was skipped

        names = {parameter: name for name, parameter in method.named_parameters()}
        shapes = {name: tuple(parameter.shape) for parameter, name in names.items()}
        if stage == 3 and method.gathered_whole:
            deepspeed.utils.set_z3_leaf_modules(method, list(method.gathered_whole))
        elements = sum(map(math.prod, shapes.values()))
        settings = _settings(stage, optimizer.config.clip, elements, ranks.device.type == "cuda")
        self._plain_linear = torch.nn.functional.linear
        self._engine = deepspeed.initialize(model=method, optimizer=optimizer, config=settings)[0]

        self._weights, pieces = _shard_of(self._engine, stage, names, ranks)
        shards, index = ([pieces], 0) if stage == 0 else (ranks.gather(pieces), ranks.rank)
        optimizer.attach(Partition(shapes, shards, index), self._weights, self._gradient)

    def _gradient(self) -> Tensor | None:
        # DeepSpeed has just waited for the norm, so reading it here costs no further wait.
        self.gradient_norm = float(
            (self._engine.optimizer if self._stage else self._engine)._global_grad_norm
        )
        if not 0 <= self.gradient_norm < math.inf:
            self.gradient_norm = math.nan
            return None
        if self._stage:
            return self._weights.grad
        flat = torch.zeros_like(self._weights)
        torch._foreach_copy_(
            [piece.of_shard(flat) for piece in self.optimizer.partition.pieces],
            [parameter.grad.flatten() for parameter in self.optimizer.param_groups[0]["params"]],
        )
        return flat

    def sums(self, batch: Batch) -> dict[str, Tensor]:
        sums = self._engine(batch, self.method.draw(batch))
        return {name: value * 0 for name, value in sums.items()} if batch.is_filler else sums

    def backward(self, batch: Batch, terms: Mapping[str, Term]) -> Tensor:
        """Add the batch's gradient to the step's; return its loss sums in the order of `terms`."""
        self._engine.set_gradient_accumulation_boundary(batch.is_last)
        sums = self.sums(batch)
        # The terms already divide by counts over all ranks, and DeepSpeed averages over ranks.
        self._engine.backward(objective(sums, terms) * self._ranks.count, scale_wrt_gas=False)
        return torch.stack([sums[name].detach() for name in terms])

    def advance(self) -> None:
        self.gradient_norm = math.nan  # ZeRO skips a non-finite step without calling the optimizer
        self._engine.step()

    def close(self) -> None:
        self._engine.destroy()
        # Stage 3 puts its own in for the whole process, and later runs would round differently.
        torch.nn.functional.linear = self._plain_linear
