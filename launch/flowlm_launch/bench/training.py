"""Whole optimizer steps on the trainer's own path: shards from disk, DeepSpeed, optimizer and EMAs."""

import math
import os
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.profiler import profile, record_function

from flowlm.compilation import compiled
from flowlm.data.batches import Loader
from flowlm.data.order import micro_batch_count
from flowlm.models.attention import attending_with
from flowlm.training.engine import Engine
from flowlm.training.micro_batch import accumulate_gradient, find_micro_batch
from flowlm.training.optimizer import ShardedOptimizer
from flowlm.training.ranks import Ranks, join_ranks
from flowlm.training.stepper import Split, take_step
from flowlm_launch.bench.breakdown import OPTIMIZER_LABEL, seconds_by_kind
from flowlm_launch.bench.flop_count import counted_flops
from flowlm_launch.bench.options import BenchOptions
from flowlm_launch.bench.timing import Timing, rates, timed
from flowlm_launch.bench.workload import Workload, scratch_folder
from flowlm_launch.plan.dry_run import dry_run

_CYCLE = 5  # rows in which the kinds come out even
_WARM_UP_STEPS, _TIMED_STEPS = 2, 5  # on a GPU
_LR = 1e-4


class _TimedEngine(Engine):
    update = Timing(0, 0)  # the last one

    def advance(self) -> None:
        if not self._engine.is_gradient_accumulation_boundary():
            super().advance()
            return
        with record_function(OPTIMIZER_LABEL):
            self.update = timed(super().advance, self._ranks.device)


def training_split(load: Workload, rank: int = 0, ranks: int = 1) -> Split:
    config, sources = load.recipe.train, load.experiment.feature_sources()["train"]
    return Split(
        load.tokens, Loader(sources, config.global_batch, rank, ranks, load.device, config.loader_threads)
    )


def _measure(load: Workload, ranks: Ranks, cleanup: ExitStack) -> dict[str, Any]:
    recipe, config, device = load.recipe, load.recipe.train, load.device
    on_gpu, share = device.type == "cuda", config.global_batch / ranks.count
    with dry_run(load.experiment) as run:
        flops_per_row = counted_flops(lambda: run(_CYCLE)) / _CYCLE

    cleanup.enter_context(compiled(config.compile))
    cleanup.enter_context(attending_with(config.attention))
    method, split = load.student(), training_split(load, ranks.rank, ranks.count)
    micro_batch = config.micro_batch
    if micro_batch == "auto":
        emas = len(recipe.optimizer.ema)
        micro_batch = find_micro_batch(method, split, config.global_batch, emas, config.zero_stage, ranks)
    micro_batches = micro_batch_count(config.global_batch, micro_batch, ranks.count)
    largest = math.ceil(share / micro_batches)
    # On a CPU an update takes longer than the rows, so one step must do and its warm-up has none.
    is_brief = (
        not on_gpu and config.zero_stage < 3 and share == micro_batches * largest and largest % _CYCLE == 0
    )
    if is_brief:
        accumulate_gradient(method, split, largest)
        method.zero_grad()

    optimizer = ShardedOptimizer(method.parameters(), recipe.optimizer, load.precision)
    engine = _TimedEngine(method, optimizer, config.zero_stage, ranks)
    cleanup.callback(engine.close)
    steps = split.in_micro_batches(micro_batch).training_batches(method, 0, range(1000), config.global_batch)
    batches = cleanup.enter_context(closing(steps))

    def step() -> np.ndarray:
        """Seconds and processor seconds of the step, the same of its update, and the wait for data."""
        results = []
        whole = timed(lambda: results.append(take_step(engine, batches, _LR, bool)), device)
        return np.array([*whole, *engine.update, results[0].data_wait_seconds])

    for _ in range(0 if is_brief else _WARM_UP_STEPS):
        step()
    samples = [step() for _ in range(0 if is_brief else _TIMED_STEPS)]
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces its start and end
    with profile() as profiled:
        last = step()
    # The median, since a rare shape may still be compiled in one of the steps.
    seconds, cpu_seconds, update, cpu_update, wait = np.median(samples or [last], axis=0).tolist()
    apart = rates(share, flops_per_row, Timing(seconds - update, cpu_seconds - cpu_update), device)
    return {
        **rates(share, flops_per_row, Timing(seconds, cpu_seconds), device),
        **{f"{key}_without_optimizer": apart[key] for key in ("rows_per_s", "rows_per_cpu_s", "tflops")},
        "ranks": ranks.count,
        "zero_stage": config.zero_stage,
        "global_batch": config.global_batch,
        "micro_batch": largest,
        "step_seconds": seconds,
        "optimizer_seconds": update,
        "breakdown_seconds": {**seconds_by_kind(profiled, on_gpu), "data wait": wait},
    }


def measure_training(options: BenchOptions) -> dict[str, Any]:
    """Rates are for each rank."""
    ranks = join_ranks()
    with ExitStack() as cleanup:
        folder = ranks.first(lambda: cleanup.enter_context(scratch_folder(options)))
        load = Workload(options, Path(folder))
        ranks.first(lambda: load.create(load.recipe.train.global_batch))
        load.open()
        ranks.first(load.write_features)
        results = _measure(load, ranks, cleanup)
        ranks.gather(None)  # no rank still needs the folder
    torch.cuda.empty_cache()
    return results
