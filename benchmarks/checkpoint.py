"""How long a checkpoint holds up training, how long it takes to write, and how long a resume takes.

    python benchmarks/checkpoint.py --json results.json

`longest_pause_s` is the longest that Python stood still during the background write: it shows a held GIL.
A resume is checksums, weights, optimizer state and the first micro-batch, without building the model.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

from figures import parser_for, publish
from flowlm.devices import seconds_of
from flowlm.training.checkpoints import CheckpointWriter, newest_sound
from flowlm.training.engine import Engine
from flowlm.training.optimizer import ShardedOptimizer
from flowlm.training.ranks import Ranks, join_ranks
from flowlm.training.stepper import Split
from flowlm_launch.bench.options import SIZES, BenchOptions
from flowlm_launch.bench.training import training_split
from flowlm_launch.bench.workload import workload

ROWS = 16


def save(engine: Engine, writer: CheckpointWriter, step: int) -> dict[str, float]:
    started = time.perf_counter()
    writer.save(step, engine.optimizer, {})
    stall, longest_pause, last = time.perf_counter() - started, 0.0, time.perf_counter()
    with ThreadPoolExecutor(1) as thread:
        written = thread.submit(writer.wait)
        while True:
            is_done, now = bool(wait([written], timeout=0.001).done), time.perf_counter()
            longest_pause, last = max(longest_pause, now - last), now
            if is_done:
                break
    written.result()
    return {"stall_s": stall, "write_s": last - started - stall, "longest_pause_s": longest_pause}


def resume(engine: Engine, split: Split, folder: Path, ranks: Ranks, step: int) -> None:
    checkpoint, _ = newest_sound(folder, ranks)
    assert checkpoint is not None
    engine.method.load_state_dict(checkpoint.whole())
    checkpoint.restore(engine.optimizer)
    with closing(split.training_batches(engine.method, 0, range(step, step + 1), ROWS)) as batches:
        next(batches)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--size", choices=SIZES, default="b")
    args, ranks = parser.parse_args(), join_ranks()
    with (
        tempfile.TemporaryDirectory() as folder,
        workload(BenchOptions(args.size, (f"cache.dir={folder}",)), ROWS) as load,
    ):
        load.write_features()
        method, split, checkpoints = (
            load.student(),
            training_split(load).alone(ROWS),
            load.folder / "checkpoints",
        )
        optimizer = ShardedOptimizer(method.parameters(), load.recipe.optimizer, load.precision)
        engine = Engine(method, optimizer, 1, ranks)
        writer = CheckpointWriter(checkpoints, ranks, 1, lambda _: False, lambda _: None)
        writer.allocate(optimizer)
        writer.wait()  # in a run, the first steps cover this
        steps = {}
        for step in (10, 1000, 1_000_000):
            steps[step] = save(engine, writer, step)
            resumed = partial(resume, engine, split, checkpoints, ranks, step)
            steps[step]["resume_s"] = seconds_of(resumed, ranks.device)
        size = sum(file.stat().st_size for file in checkpoints.rglob("*.safetensors"))
        copy = 0.0
        for shard in optimizer.shards.values():
            host = torch.zeros(len(shard), pin_memory=shard.is_cuda)
            copy += seconds_of(partial(host.copy_, shard), ranks.device)
    publish({"size": args.size, "gb": size / 1e9, "copy_to_host_s": copy, "by_step": steps}, args.json)


if __name__ == "__main__":
    main()
