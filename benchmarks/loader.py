"""The loader's rate on paper-shaped rows in the page cache, and the time to open a large cache.

    python benchmarks/loader.py --json results.json

The rate covers shuffling, reading, checksums and packing: all up to the copy to the device.
"""

import tempfile
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from figures import parser_for, publish
from flowlm.data.batches import FeatureSource, Loader, Step
from flowlm.data.codecs import encode
from flowlm.data.order import step_rows
from flowlm.data.shards import ShardLayout, ShardReader, ShardSet
from flowlm.data.tokens import TokenRows, TokenSet, TokenSplit, TokenWriter, Vocabulary
from flowlm.devices import local_device
from flowlm_launch.bench.options import BenchOptions
from flowlm_launch.bench.timing import timed
from flowlm_launch.bench.workload import workload

GLOBAL_BATCH, MICRO_BATCH, SHARD_ROWS = 512, 16, 2048


@dataclass(frozen=True)
class HostSide:
    source: FeatureSource

    def fetch(self, row_ids: np.ndarray, rows: TokenRows, device: torch.device) -> Callable[[], torch.Tensor]:
        self.source.fetch(row_ids, rows, device)
        return lambda: torch.empty(0)


def read_steps(tokens: TokenSplit, sources: dict[str, FeatureSource], numbers: range, threads: int) -> None:
    host_sides = {name: HostSide(source) for name, source in sources.items()}
    row_ids = ((number, step_rows(0, number, GLOBAL_BATCH, len(tokens))) for number in numbers)
    steps = (Step(0, number, ids, tokens.read(ids)) for number, ids in row_ids)
    deque(Loader(host_sides, MICRO_BATCH, 0, 1, local_device(), threads).batches(steps), maxlen=0)


def rate(folder: Path, steps: int, overrides: list[str]) -> dict[str, float]:
    with workload(BenchOptions("b", (f"cache.dir={folder}", *overrides)), 2 * GLOBAL_BATCH) as load:
        load.write_features()
        sources, threads = load.experiment.feature_sources()["train"], load.recipe.train.loader_threads
        read_steps(load.tokens, sources, range(2), threads)
        timing = timed(lambda: read_steps(load.tokens, sources, range(steps), threads), load.device)
        return {
            "rows_per_s": steps * GLOBAL_BATCH / timing.seconds,
            "rows_per_cpu_s": steps * GLOBAL_BATCH / timing.cpu_seconds,
            "mb_per_row": sum(job.bytes_per_row() for job in load.experiment.cache_jobs()) / 1e6,
        }


def opening(folder: Path, rows: int) -> dict[str, float]:
    """Until a step deep in the run has been read. Rows are short, and every shard is a link to the first."""
    rows += -rows % SHARD_ROWS
    folder.mkdir()
    writer = TokenWriter(folder, 1024, Vocabulary(8, 7, [7]))
    for _ in range(rows // SHARD_ROWS):
        writer.add("train", np.tile([1, 2, 7], SHARD_ROWS), np.full(SHARD_ROWS, 1), np.full(SHARD_ROWS, 3))
    writer.finish({})
    layout = ShardLayout(rows, SHARD_ROWS, 8, ["content"], "bf16", {})
    shards, record = ShardSet(folder / "features", layout), encode({"content": torch.ones(1, 8)}, {}, "bf16")
    shards.create()
    with shards.writer(0) as write:
        for row_id in range(SHARD_ROWS):
            write(row_id, record)
    for shard in range(1, len(shards)):
        for suffix in (".tar", ".index.npy"):
            shards.tar_path(shard).with_suffix(suffix).hardlink_to(shards.tar_path(0).with_suffix(suffix))

    def open_and_read() -> None:
        reader = ShardReader(ShardSet(shards.folder, layout))
        read_steps(TokenSet(folder).splits["train"], {"encoder": reader}, range(50_000, 50_001), 1)

    return {"rows": rows, "shards": len(shards), **timed(open_and_read, local_device())._asdict()}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("overrides", metavar="key=value", nargs="*")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--open-rows", type=int, nargs="+", default=[3_000_000, 30_000_000])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        figures = {
            "loader": rate(Path(folder), args.steps, args.overrides),
            "opening": [opening(Path(folder) / f"{i}", rows) for i, rows in enumerate(args.open_rows)],
        }
    publish(figures, args.json)


if __name__ == "__main__":
    main()
