"""Bench results on disk, where `flowlm plan` finds them."""

import math
from pathlib import Path
from typing import Any

from flowlm.digests import fingerprint
from flowlm.storage import read_manifest, write_manifest

FORMAT, VERSION = "flowlm-bench", 1


def write_results(path: Path, results: dict[str, Any]) -> None:
    write_manifest(path, FORMAT, VERSION, results)


def read_results(path: Path) -> dict[str, Any]:
    return read_manifest(path, FORMAT, VERSION)


def record_results(cache_dir: Path, results: dict[str, Any]) -> None:
    """They replace those of the same size, precision and device."""
    key = fingerprint([results["device"], results["precision"]])
    write_results(cache_dir / "bench" / f"{results['size']}-{key}.json", results)


def nearest_training_result(cache_dir: Path, flops_per_row: float, precision: str) -> dict[str, Any] | None:
    """Of those at this precision, a GPU's before a CPU's, then the nearest in work for a row."""
    found = [
        {
            **{key: results[key] for key in ("device", "memory_gb", "size")},
            "tflop_per_row": results["training"]["tflop_per_row"],
            "tflops": results["training"]["tflops_without_optimizer"],
        }
        for results in map(read_results, sorted(cache_dir.glob("bench/*.json")))
        if results["precision"] == precision
    ]
    return min(
        found,
        key=lambda r: (r["memory_gb"] is None, abs(math.log(r["tflop_per_row"] * 1e12 / flops_per_row))),
        default=None,
    )
