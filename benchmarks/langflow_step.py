"""LangFlow's training and sampling against the authors' way, at the OpenWebText shapes with random weights.

    python benchmarks/langflow_step.py --json results.json

`plain` is eager, with bf16 blocks, and with the bias product, the softmax and softmax times embedding in
fp32 on whole tensors. Each side runs in a process of its own, and leaves the optimizer out.
"""

import multiprocessing
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from figures import parser_for, publish
from flowlm.compilation import compiled
from flowlm.data.batches import Batch, Step
from flowlm.data.tokens import TokenRows, Vocabulary
from flowlm.devices import (
    autocast,
    local_device,
    resolve_precision,
    round_linears_once,
    upload,
    use_tf32_with,
)
from flowlm.diffusion.gamma import gumbel_curve, levels_at, noised, ode_step
from flowlm.diffusion.samplers import Prompts, walk
from flowlm.methods.interface import objective
from flowlm.methods.langflow import LangFlowMethod, LangFlowObjective
from flowlm.methods.langflow_sampling import LangFlowSampler
from flowlm.models.langflow import LangFlowNetwork, LangFlowShape
from flowlm.training.metrics import peak_memory_gb
from flowlm_launch.bench.timing import timed

SHAPE, CANVAS = LangFlowShape(vocabulary=50_257), 1024
Work = Callable[[], object]


def _plain_logits(
    network: LangFlowNetwork, table: Tensor, z: Tensor, estimate: Tensor, gamma: Tensor
) -> Tensor:
    hidden, evidence = network(z, estimate, gamma).chunk(2, dim=-1)
    with autocast(z.device, network.precision):
        logits = F.linear(hidden, network.token_weights.out, network.token_weights.out_bias)
    return logits.float() + evidence @ table.T


def _plain_table(network: LangFlowNetwork) -> Tensor:
    return F.normalize(network.token_weights.embedding, dim=-1) * SHAPE.width**0.5


def training(is_fast: bool, network: LangFlowNetwork, rows: int) -> Work:
    method, device = LangFlowMethod(network, LangFlowObjective(bias_ramp_steps=0)), local_device()
    ids = np.random.default_rng(0).integers(SHAPE.vocabulary, size=(rows, CANVAS))
    step = Step(
        0,
        0,
        np.arange(rows),
        TokenRows.pad(list(ids), [0] * rows, CANVAS, Vocabulary(SHAPE.vocabulary, 0, [])),
    )
    batch = Batch(step, step.row_ids, {}, device)

    def plain() -> None:
        draws, table, gumbel, targets = (
            method.draw(batch),
            _plain_table(network),
            network.gumbel(),
            upload(ids, device),
        )
        gamma = levels_at("gumbel", upload(draws.quantile, device), gumbel).gamma
        z = noised(table[targets], draws.noise, gamma)
        estimate, some = torch.zeros_like(z), upload(np.flatnonzero(draws.is_self_conditioned), device)
        with torch.no_grad():
            estimate[some] = (
                _plain_logits(network, table, z[some], estimate[some], gamma[some]).softmax(-1) @ table
            )
        logits = _plain_logits(network, table, z, estimate, gamma)
        ce = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
        (ce.mean() + (gumbel_curve(gamma, gumbel) - ce.mean(1).detach()).square().mean()).backward()

    return (
        (lambda: objective(method(batch, method.draw(batch)), method.terms(step)).backward())
        if is_fast
        else plain
    )


def sampling(is_fast: bool, network: LangFlowNetwork, rows: int) -> Work:
    """One denoiser call."""
    noise = torch.randn(rows, CANVAS, SHAPE.width, device=local_device())
    sampler = LangFlowSampler(
        network.requires_grad_(False).eval(), "gumbel", True, graphed=is_fast and noise.is_cuda
    )
    grid = sampler.grid(2)
    if is_fast:
        round_linears_once(network.blocks, network.precision)
        no_prompts = Prompts(noise[:, :0], noise[:, :0, :1].bool())
        return lambda: deque(sampler.walk(no_prompts, noise, grid, 1.0))

    def denoise(z: Tensor, estimate: Tensor, gamma: float) -> Tensor:
        table = _plain_table(network)
        return _plain_logits(network, table, z, estimate, z.new_full((rows,), gamma)).softmax(-1) @ table

    return lambda: deque(walk(denoise, ode_step, noise, torch.zeros_like(noise), grid[:1]))


def measure(task: Callable[[bool, LangFlowNetwork, int], Work], is_fast: bool) -> dict[str, float]:
    device, precision = local_device(), resolve_precision("auto")
    rows, repeats = (16, 20) if device.type == "cuda" else (4, 2)
    use_tf32_with(precision)
    work = task(is_fast, LangFlowNetwork(SHAPE, precision).to(device), rows)
    with compiled(is_fast):
        work()
        timing = timed(work, device, repeats)
    return {"rows_per_s": rows * repeats / timing.seconds, "peak_gb": peak_memory_gb(device)}


def main() -> None:
    args, figures = parser_for(__doc__).parse_args(), {}
    for task in (training, sampling):
        sides = {}
        for side in ("fast", "plain"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                sides[side] = process.submit(measure, task, side == "fast").result()
        ratios = {f"{key}_ratio": sides["fast"][key] / sides["plain"][key] for key in sides["fast"]}
        figures[task.__name__] = {**sides, **ratios}
    publish(figures, args.json)


if __name__ == "__main__":
    main()
