"""Bench results as text."""

from collections.abc import Iterator
from typing import Any

from flowlm_launch.text_tables import figure, table

_RATES = {
    "part": "",
    "rows_per_s": "rows/s",
    "tflop_per_row": "TFLOP a row",
    "tflops": "TFLOP/s",
    "mfu": "MFU",
    "peak_gb": "peak GB",
}


def _training(results: dict[str, Any]) -> Iterator[str]:
    training = results["training"]
    yield (
        f"\nA step of {training['global_batch']} rows takes {figure(training['step_seconds'])} s: "
        f"{training['ranks']} rank(s), micro-batch {training['micro_batch']}, ZeRO {training['zero_stage']}"
    )
    shares = [
        {"kind": kind, "seconds": seconds, "share": f"{seconds / training['step_seconds']:.1%}"}
        for kind, seconds in training["breakdown_seconds"].items()
    ]
    yield table(shares, {"kind": "", "seconds": "seconds", "share": "of the step"})
    if "speed_up" in results:
        yield f"Optimizer apart, training is {figure(results['speed_up'])} times as fast as the plain step."


def result_lines(results: dict[str, Any]) -> Iterator[str]:
    yield "Size {size} in {precision}, measured on {device}; rates are for one device".format(**results)
    if check := results.get("check"):
        yield (
            f"Against eager fp32: losses differ by {check['loss_error']:.1e} and gradients by "
            f"{check['gradient_error']:.1e} at most: {'passed' if check['passed'] else 'FAILED'}"
        )
        if seconds := check.get("attention_seconds_per_row"):
            times = ", ".join(f"{name} {figure(1e6 * value)}" for name, value in seconds.items())
            yield f"Attention uses {check['attention']}. Microseconds for a row and block, both ways: {times}"
    if parts := [part for part in ("training", "plain", "caching", "sampling") if part in results]:
        yield "\n" + table(({"part": part, **results[part]} for part in parts), _RATES)
    if "training" in results:
        yield from _training(results)
    if sampling := results.get("sampling"):
        yield (
            f"Sampling {sampling['seeds']} seed(s) at {sampling['nfe']} NFE is "
            f"{figure(sampling['speed_up'])} times as fast as a plain eager loop."
        )
