"""The cache stage's speed: frozen models, codec and shards."""

from functools import partial
from typing import Any

import numpy as np
import torch

from flowlm_launch.bench.flop_count import counted_flops
from flowlm_launch.bench.options import BenchOptions
from flowlm_launch.bench.timing import Timing, rates, timed
from flowlm_launch.bench.workload import workload


def measure_caching(options: BenchOptions) -> dict[str, Any]:
    """Rates are for a row's features together."""
    rows = 512 if torch.cuda.is_available() else 4
    overrides = f"cache.shard_rows={rows}", "encoder.live=false", "teacher.live=false"
    with workload(options, rows, *overrides) as load:
        for role in load.experiment.frozen:
            load.write_frozen_weights(role)
        timings, flops_per_row, bytes_per_row = {}, 0.0, 0.0
        for job in load.experiment.cache_jobs():
            job.shards.create()
            flops_per_row += counted_flops(partial(job.feature, load.tokens.read(np.arange(1))))
            write = partial(job.write_shard, 0, lambda _: None)
            if load.device.type == "cuda":
                write()  # on a CPU, counting was the warm-up
            timings[job.name] = timed(write, load.device)
            bytes_per_row += job.bytes_per_row()
    total = Timing(*map(sum, zip(*timings.values(), strict=True)))
    return {
        **rates(rows, flops_per_row, total, load.device),
        "rows_per_s_by_feature": {name: rows / timing.seconds for name, timing in timings.items()},
        "bytes_per_row": bytes_per_row,
    }
