"""The baseline's speed: forward and backward of the papers' step, with no optimizer and no loader."""

import math
from functools import partial
from typing import Any

import numpy as np

from flowlm.compilation import compiled
from flowlm.data.batches import Batch
from flowlm.errors import FlowlmError
from flowlm.models.attention import attending_with
from flowlm.models.frozen import FrozenModel
from flowlm.training.micro_batch import gpu_peak_bytes
from flowlm_launch.bench.flop_count import counted_flops
from flowlm_launch.bench.options import BenchOptions
from flowlm_launch.bench.plain_step import PlainStep
from flowlm_launch.bench.timing import rates, timed
from flowlm_launch.bench.workload import size_of, workload
from flowlm_launch.plan.dry_run import training_step


def measure_plain(options: BenchOptions) -> dict[str, Any]:
    authors_rows = 32 if size_of(options) == "b" else 16  # their micro-batch on an H200
    with workload(options, authors_rows) as load:
        device, on_gpu = load.device, load.device.type == "cuda"
        frozen = {
            role: FrozenModel(load.write_frozen_weights(role), load.layers[role], device, load.precision)
            for role in load.experiment.frozen
        }
        method = load.student()
        baseline = PlainStep(method, frozen["encoder"], load.layers["encoder"][0], frozen.get("teacher"))

        def micro_step(rows: int) -> None:
            batch = Batch(training_step(load.experiment, 0, rows), np.arange(rows), {}, device)
            baseline.losses(batch.rows, method.draw(batch))["total"].backward()

        flops_per_row = counted_flops(partial(micro_step, 1), on_gpu)  # on a CPU, this is also the warm-up
        with compiled(on_gpu and load.recipe.train.compile), attending_with(load.recipe.train.attention):
            rows = authors_rows if on_gpu else 1  # a CPU has room for no more
            while on_gpu and gpu_peak_bytes(partial(micro_step, rows), device) == math.inf:
                if not (rows := rows // 2):
                    raise FlowlmError(
                        "one row of the plain step does not fit in this GPU; leave that part out"
                    )
            repeats = 10 if on_gpu else 2
            timing = timed(partial(micro_step, rows), device, repeats)
        return {**rates(rows * repeats, flops_per_row, timing, device), "micro_batch": rows}
