"""Running the parts, each in a process of its own so that its peak memory is its own."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from flowlm.compilation import check_compiler
from flowlm.devices import device_name, local_device, resolve_precision, use_tf32_with
from flowlm.errors import FlowlmError
from flowlm.models.attention import check_attention
from flowlm.progress import say
from flowlm_launch.bench.caching import measure_caching
from flowlm_launch.bench.check import measure_check
from flowlm_launch.bench.options import BenchOptions
from flowlm_launch.bench.plain_training import measure_plain
from flowlm_launch.bench.results import read_results, record_results, write_results
from flowlm_launch.bench.sampling import measure_sampling
from flowlm_launch.bench.text import result_lines
from flowlm_launch.bench.training import measure_training
from flowlm_launch.bench.workload import bench_recipe, size_of
from flowlm_launch.launchers import is_launched, launch, local_rank_count, meet_in, rank_and_count

_MEASURES: dict[str, Callable[[BenchOptions], dict[str, Any]]] = {
    "check": measure_check,
    "training": measure_training,
    "plain": measure_plain,
    "caching": measure_caching,
    "sampling": measure_sampling,
}
_IS_PART = "FLOWLM_BENCH_PART"  # set for the processes that `measure_apart` starts


def measure_here(options: BenchOptions, parts: Sequence[str]) -> dict[str, Any]:
    recipe, device = bench_recipe(options), local_device()
    precision, on_gpu = resolve_precision(recipe.train.precision), device.type == "cuda"
    check_attention("train.attention", recipe.train.attention, device, precision)
    meet_in(Path(recipe.cache.dir))
    results = {
        "size": size_of(options),
        "overrides": list(options.overrides),
        "device": device_name(device) + ("" if on_gpu else f" with {torch.get_num_threads()} thread(s)"),
        "memory_gb": torch.cuda.get_device_properties(device).total_memory / 1e9 if on_gpu else None,
        "precision": precision,
        "torch": str(torch.__version__),
    }
    use_tf32_with(precision)
    return results | {part: _MEASURES[part](options) for part in parts}


def measure_apart(options: BenchOptions, parts: Sequence[str], ranks: int) -> dict[str, Any]:
    results: dict[str, Any] = {}
    os.environ[_IS_PART] = "1"
    try:
        with tempfile.TemporaryDirectory(prefix="flowlm-") as folder:
            for part in parts:
                say(f"Measuring: {part}")
                path = Path(folder) / f"{part}.json"
                arguments = ["bench", *options.arguments(), f"--only={part}", f"--json={path}"]
                launch(arguments, ranks if part == "training" else 1)
                results = results | read_results(path) if part == "training" else read_results(path) | results
    finally:
        del os.environ[_IS_PART]
    if "training" in results and "plain" in results:
        results["speed_up"] = (
            results["training"]["rows_per_s_without_optimizer"] / results["plain"]["rows_per_s"]
        )
    return results


def bench(
    options: BenchOptions, parts: Sequence[str], ranks: int | None, json: Path | None, record: bool
) -> None:
    """Under a launcher of several ranks, only training is measured."""
    recipe = bench_recipe(options)
    if options.seeds is not None and options.seeds < 1:
        raise FlowlmError("--seeds must be at least 1")
    if recipe.train.compile:
        check_compiler("train.compile")
    rank, count = rank_and_count()
    if is_launched():
        results = measure_here(options, ["training"] if count > 1 else parts)
    else:
        results = measure_apart(options, parts, local_rank_count(ranks))
    if rank:
        return
    if json:
        write_results(json, results)
    if _IS_PART in os.environ:
        return
    print(*result_lines(results), sep="\n")
    if not results.get("check", {"passed": True})["passed"]:
        raise FlowlmError(
            "the fast path does not match fp32 here; try another train.attention, or train.compile=false"
        )
    if record and "training" in results:
        record_results(Path(recipe.cache.dir), results)
