"""`train.micro_batch: auto`: the most rows that fit in a GPU beside the training state."""

import gc
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

import torch

from flowlm.errors import FlowlmError
from flowlm.methods.interface import Method, objective
from flowlm.training.engine import BUCKET_ELEMENTS, PREFETCHED_SHARE
from flowlm.training.orthogonalize import BATCH_ELEMENTS
from flowlm.training.ranks import Ranks
from flowlm.training.stepper import Split

USABLE_SHARE = 0.88  # the rest is for NCCL, fragmentation, and batches that need more than the one tried
_FIRST_TRY = 5
_FILLING_ROWS = 32
_CPU_POSITIONS = 5120  # a CPU is no faster with more, and cannot try without risking the process


@dataclass(frozen=True)
class StateMemory:
    """What one rank holds besides activations, in bytes. All of it is fp32."""

    parameter_sizes: Sequence[int]
    emas: int
    stage: int
    ranks: int

    @property
    def resident(self) -> float:
        total, largest = sum(self.parameter_sizes), max(self.parameter_sizes)
        # Weights, gradients, momentum and the EMAs; ZeRO adds a master copy of its shard.
        if self.stage == 0:
            return 4 * total * (3 + self.emas)
        whole = {1: 2, 2: 1, 3: 0}[self.stage]
        elements = total * (whole + (4 + self.emas - whole) / self.ranks) + 2 * min(total, BUCKET_ELEMENTS)
        if self.stage == 3:
            elements += 2 * largest + total * PREFETCHED_SHARE
        return 4 * elements

    @property
    def during_update(self) -> float:
        """Activations are gone by then; two copies of the shard and Newton-Schulz's matrices are not."""
        total, largest = sum(self.parameter_sizes), max(self.parameter_sizes)
        shard = max(largest, total / (self.ranks if self.stage else 1))
        return self.resident + 4 * (2 * shard + 3 * max(largest, min(shard, BATCH_ELEMENTS)))


def largest_fitting(peak_bytes: Callable[[int], float], empty: float, room: float, share: int) -> int:
    """The largest micro-batch of a rank's `share` of a step whose peak is within `room`, or 0.

    Each try compiles, so it tries only sizes that save a micro-batch, and aims along the line through the
    best so far and the last try.
    """
    sizes = sorted({math.ceil(share / count) for count in range(1, share + 1)})
    best, best_peak, too_large, aim = 0, empty, math.inf, float(_FIRST_TRY)
    while untried := [size for size in sizes if best < size < too_large and size <= aim]:
        # Running out of memory tells nothing of the line, so after a failure the range is at least halved.
        middle = math.sqrt(max(best, 1) * too_large)
        size = max((size for size in untried if size <= middle), default=untried[0])
        if (peak := peak_bytes(size)) < math.inf:
            aim = best + (room - best_peak) * (size - best) / max(peak - best_peak, 1)
        if peak <= room:
            best, best_peak = size, peak
        else:
            too_large = size
    return best


def _gpu_room(device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    return USABLE_SHARE * (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))


def gpu_peak_bytes(work: Callable[[], object], device: torch.device) -> float:
    """Infinite if the work does not fit."""
    try:
        work()  # compiling and tuning take memory of their own
        torch.cuda.reset_peak_memory_stats(device)
        work()
        peak: float = torch.cuda.max_memory_allocated(device)
    except RuntimeError as error:  # the compiler wraps torch.OutOfMemoryError in errors of its own
        if "out of memory" not in str(error):
            raise
        peak = math.inf
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def accumulate_gradient(method: Method, split: Split, rows: int) -> None:
    """One micro-batch, with no engine and so with no collective in which a failing rank leaves the rest."""
    # Rows on shorter canvases go several to one, so it takes more of them to fill a micro-batch.
    step_rows = rows * (_FILLING_ROWS if method.has_varying_rows else 1)
    with closing(split.alone(rows).training_batches(method, 0, range(1), step_rows)) as batches:
        batch = max(batches, key=lambda batch: batch.rows.ids.size)
    objective(method(batch, method.draw(batch)), method.terms(batch.step)).backward()


def find_micro_batch(
    method: Method, split: Split, global_batch: int, emas: int, stage: int, ranks: Ranks
) -> int:
    """The same on all ranks. Call it before the engine takes the method, in the modes that training uses."""
    share = math.ceil(global_batch / ranks.count)
    if (room := _gpu_room(ranks.device)) is None:
        return max(1, min(share, _CPU_POSITIONS // split.tokens.canvas))
    sizes = [parameter.numel() for parameter in method.parameters()]
    state = StateMemory(sizes, emas, stage, ranks.count)

    def peak_bytes(rows: int) -> float:
        measured = gpu_peak_bytes(lambda: accumulate_gradient(method, split, rows), ranks.device)
        return measured - 8 * sum(sizes) + state.resident  # the trial holds whole weights and gradients

    def search() -> int:
        method.to(ranks.device)
        return largest_fitting(peak_bytes, state.resident, room, share)

    found = min(ranks.each(search))
    method.zero_grad()
    if not found:
        raise FlowlmError(
            f"train.micro_batch: not even one row fits in {room / 1e9:.0f} GB; "
            "set train.activation_checkpointing=true, or a higher train.zero_stage on more GPUs"
        )
    return found
