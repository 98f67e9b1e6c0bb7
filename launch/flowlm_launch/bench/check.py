"""The path that trains, against the same step in eager fp32: two blocks at the true widths."""

from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from flowlm.compilation import compiled
from flowlm.devices import Precision, use_tf32_with
from flowlm.methods.interface import objective
from flowlm.models.attention import attending_with, backend_seconds, preferred
from flowlm_launch.bench.options import BenchOptions
from flowlm_launch.bench.training import training_split
from flowlm_launch.bench.workload import workload

_ROWS = 5
# Relative errors of the worst loss term and the worst parameter's gradient. bf16 keeps 8 bits.
LIMITS = {"bf16": (0.01, 0.1), "fp32": (1e-4, 1e-3)}


def measure_check(options: BenchOptions) -> dict[str, Any]:
    with workload(options, _ROWS, "model.depth=2", "repa.depth=1") as load:
        load.write_features()
        config, method = load.recipe.train, load.student()
        with closing(
            training_split(load).alone(_ROWS).training_batches(method, 0, range(1), _ROWS)
        ) as batches:
            batch = next(batches)

        def losses_and_gradients(precision: Precision) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
            method.network.precision = precision
            use_tf32_with(precision)
            sums = method(batch, method.draw(batch))
            names, parameters = zip(*method.named_parameters(), strict=True)
            gradients = torch.autograd.grad(objective(sums, method.terms(batch.step)), parameters)
            return {name: value.detach() for name, value in sums.items()}, dict(
                zip(names, gradients, strict=True)
            )

        exact = losses_and_gradients("fp32")
        with compiled(config.compile), attending_with(config.attention):
            fast = losses_and_gradients(load.precision)

    loss_error, gradient_error = (
        # torch's maximum, unlike Python's, keeps a NaN.
        torch.stack([(ours[name] - x).norm() / x.norm().clamp(min=1e-30) for name, x in truth.items()])
        .max()
        .item()
        for ours, truth in zip(fast, exact, strict=True)
    )
    loss_limit, gradient_limit = LIMITS[load.precision]
    results = {
        "loss_error": loss_error,
        "gradient_error": gradient_error,
        "passed": loss_error <= loss_limit and gradient_error <= gradient_limit,
    }
    if load.device.type == "cuda" and load.precision == "bf16":
        shape = method.network.shape
        length = load.tokens.canvas + shape.condition_tokens + bool(shape.reg_width)
        seconds = backend_seconds(
            load.device, torch.bfloat16, length, shape.heads, shape.width // shape.heads
        )
        chosen = preferred(seconds) if config.attention == "auto" else config.attention
        return {**results, "attention": chosen, "attention_seconds_per_row": seconds}
    return results
