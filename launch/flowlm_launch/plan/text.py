"""A forecast as text."""

from collections.abc import Iterator
from typing import Any

from flowlm_launch.text_tables import figure, table

_SHOWN_GPUS = (1, 8, 64)
_MEMORY = {
    "gpus": "GPUs",
    "zero_stage": "ZeRO",
    "state_gb": "state GB",
    "micro_batch": "micro-batch",
    "peak_gb": "peak GB",
    "fits": "fits",
}
_SCALING = {
    "gpus": "GPUs",
    "compute_s": "compute s",
    "communication_s": "waiting s",
    "optimizer_s": "optimizer s",
    "rows_per_s": "rows/s",
    "read_mb_per_s": "read MB/s",
    "hours": "hours",
    "gpu_hours": "GPU-hours",
}


def _size(count: float) -> str:
    unit, name = next(
        (u, n) for u, n in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if count >= u or n == "kB"
    )
    return f"{figure(count / unit)} {name}"


def _storage(plan: dict[str, Any]) -> Iterator[str]:
    cache = plan["cache"]
    if per_row := cache["bytes_per_row"]:
        parts = ", ".join(f"{name} {_size(size)}" for name, size in per_row.items())
        yield f"Cache        {_size(cache['bytes'])} (a row: {parts})"
        verdict = "" if cache["bytes_to_write"] <= cache["free_bytes"] else ": NOT ENOUGH ROOM"
        yield (
            f"             {_size(cache['bytes_to_write'])} to write, "
            f"{_size(cache['free_bytes'])} free in {cache['dir']}{verdict}"
        )
    else:
        yield "Cache        no features are stored"
    if cache["live"]:
        yield f"Live         {', '.join(cache['live'])}: its time and memory are not in the figures below"
    yield f"Checkpoints  {_size(plan['checkpoint_bytes'])} each, {_size(plan['output_free_bytes'])} free"


def plan_lines(plan: dict[str, Any]) -> Iterator[str]:
    calculated, bench = plan["calculated"], plan["bench"]
    hardware = calculated["hardware"]
    yield "Rows         " + ", ".join(f"{count:,} {name}" for name, count in plan["rows"].items())
    yield f"Steps        {plan['steps']:,} of {plan['global_batch']:,} rows, {figure(plan['epochs'])} epochs"
    yield f"Model        {plan['parameters']:,} parameters, {figure(plan['tflop_per_row'])} TFLOP a row"
    yield from _storage(plan)
    if bench is not None:
        yield (
            f"Bench        {figure(bench['tflops'])} TFLOP/s measured on {bench['device']} at size "
            f"{bench['size']}; at that rate, {figure(bench['device_hours'])} device-hours, optimizer apart"
        )
    yield f"\nMemory for each {hardware['gpu']}, calculated for an uncompiled step; a compiled one needs less"
    yield table((row for row in calculated["memory"] if row["gpus"] in _SHOWN_GPUS), _MEMORY)
    is_measured = bench is not None and bench["memory_gb"] is not None
    basis = "from `flowlm bench`" if is_measured else "assumed; `flowlm bench` on a GPU measures it"
    yield (
        f"\nScaling on {hardware['gpu']} under ZeRO {plan['zero_stage']}, calculated, not measured, "
        f"at {figure(hardware['tflops'])} TFLOP/s ({basis})"
    )
    yield table(calculated["scaling"], _SCALING)
