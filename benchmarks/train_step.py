"""Our training step against the papers' step done plainly, at ELF-REG's true shapes with random weights.

    python benchmarks/train_step.py --json results.json

Each side runs in a process of its own. `fast` is the trainer's path: shards from disk, DeepSpeed, compiled
blocks. The rates leave the optimizer out; one update of ours is timed apart.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

import paper_shapes
from flop_count import counted_flops
from flowlm.compilation import compiled
from flowlm.data.batches import Batch, Loader, Step
from flowlm.data.shards import ShardReader
from flowlm.devices import local_device, resolve_precision, use_tf32_with
from flowlm.methods.interface import objective
from flowlm.models.frozen import FrozenModel
from flowlm.training.engine import Engine
from flowlm.training.metrics import peak_memory_gb
from flowlm.training.optimizer import ShardedOptimizer
from flowlm.training.ranks import join_ranks
from flowlm_launch.recipe import load_recipe
from plain_step import PlainStep

CYCLE = 5  # rows in which the kinds come out even


def _seconds(work: Callable[[], object], repeats: int = 1) -> float:
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else torch.cpu.synchronize
    synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return time.perf_counter() - started


def _step(folder: Path, rows: int) -> Step:
    row_ids = np.arange(rows)
    return Step(0, 0, row_ids, paper_shapes.random_tokens(folder / "tokens", rows).read(row_ids))


def fast(args: argparse.Namespace, folder: Path) -> dict[str, float]:
    recipe, ranks = load_recipe(args.recipe), join_ranks()
    micro_batch = recipe.train.micro_batch if ranks.device.type == "cuda" else CYCLE
    micro_batches = args.warm_up + args.repeats
    step = _step(folder, micro_batch * micro_batches)
    sources = {
        name: ShardReader(s) for name, s in paper_shapes.random_features(folder, len(step.rows)).items()
    }
    method = paper_shapes.student(recipe, args.precision).to(ranks.device)
    terms = method.terms(step)

    five = Step(0, 0, step.row_ids[:CYCLE], step.rows[:CYCLE])
    (counted,) = Loader(sources, CYCLE, 0, 1, ranks.device, 1).batches([five])
    flops = counted_flops(lambda: objective(method(counted, method.draw(counted)), terms).backward())
    method.zero_grad()

    optimizer = ShardedOptimizer(method.parameters(), recipe.optimizer, args.precision)
    engine = Engine(method, optimizer, recipe.train.zero_stage, micro_batches, ranks)
    batches = Loader(sources, micro_batch, 0, 1, ranks.device, recipe.train.loader_threads).batches([step])

    def micro_step() -> None:
        batch = next(batches)
        if batch.positions[0]:
            engine.advance()
        engine.backward(batch, terms)

    with compiled(recipe.train.compile):
        _seconds(micro_step, args.warm_up)
        seconds = _seconds(micro_step, args.repeats)
    return {
        "rows_per_s": micro_batch * args.repeats / seconds,
        "tflop_per_row": flops / CYCLE / 1e12,
        "peak_gb": peak_memory_gb(ranks.device),
        "micro_batch": micro_batch,
        "optimizer_seconds": _seconds(engine.advance),
    }


def plain(args: argparse.Namespace, folder: Path) -> dict[str, float]:
    recipe, device = load_recipe(args.recipe), local_device()
    on_gpu = device.type == "cuda"
    # The authors' micro-batch needs an H200's memory; a CPU has room for one row.
    roomy = on_gpu and torch.cuda.get_device_properties(device).total_memory > 120e9
    micro_batch = (recipe.train.micro_batch if roomy else recipe.train.micro_batch // 2) if on_gpu else 1
    step = _step(folder, micro_batch)
    batch = Batch(step, step.row_ids, {}, device)

    def frozen(role: str, layers: list[int]) -> FrozenModel:
        return FrozenModel(
            paper_shapes.random_qwen3(folder, role, max(layers)), layers, device, args.precision
        )

    assert recipe.encoder.layer is not None
    teacher = frozen("teacher", [recipe.repa.teacher_layer, recipe.reg.teacher_layer])
    encoder = frozen("encoder", [recipe.encoder.layer])
    method = paper_shapes.student(recipe, args.precision).to(device)
    baseline = PlainStep(method, encoder, recipe.encoder.layer, teacher)

    def micro_step() -> None:
        baseline.losses(batch.rows, method.draw(batch))["total"].backward()

    flops = counted_flops(micro_step)
    with compiled(on_gpu):
        _seconds(micro_step, args.warm_up if on_gpu else 0)  # on a CPU, counting was the warm-up
        seconds = _seconds(micro_step, args.repeats)
    return {
        "rows_per_s": micro_batch * args.repeats / seconds,
        "tflop_per_row": flops / micro_batch / 1e12,
        "peak_gb": peak_memory_gb(device),
        "micro_batch": micro_batch,
    }


def _run_side(
    side: Callable[[argparse.Namespace, Path], dict[str, float]], args: argparse.Namespace
) -> dict[str, float]:
    use_tf32_with(args.precision)
    with tempfile.TemporaryDirectory() as folder:
        return side(args, Path(folder))


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--recipe", default="gsm8k-b-reg", help="for the model's size (default: %(default)s)")
    parser.add_argument("--precision", choices=["auto", "bf16", "fp32"], default="auto")
    parser.add_argument("--warm-up", type=int, default=5 if on_gpu else 1, metavar="MICRO_BATCHES")
    parser.add_argument("--repeats", type=int, default=20 if on_gpu else 2, metavar="MICRO_BATCHES")
    args = parser.parse_args()
    args.precision = resolve_precision(args.precision, torch.device("cuda" if on_gpu else "cpu"))

    sides = {}
    for side in (fast, plain):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            sides[side.__name__] = process.submit(_run_side, side, args).result()
    results = {
        "recipe": args.recipe,
        "device": torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads",
        "precision": args.precision,
        **sides,
        "speed_up": sides["fast"]["rows_per_s"] / sides["plain"]["rows_per_s"],
    }
    print(json.dumps(results, indent=1))
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
