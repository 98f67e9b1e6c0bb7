"""A model of a training step's time on many GPUs. docs/plan.md states it; nothing in it is measured."""

import math
from dataclasses import dataclass

from flowlm.data.order import micro_batch_count
from flowlm.training.orthogonalize import newton_schulz_flops

GPU_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_OVERLAPPED_SHARE = 0.5  # of a micro-batch's time: most of its backward pass


@dataclass(frozen=True)
class Hardware:
    """By default an 8 x H200 node with NVLink and one 400 Gb/s adapter for each GPU."""

    gpu: str = "H200"
    memory_gb: float = 150.0
    tflops: float = 400.0  # sustained over forward and backward
    tf32_tflops: float = 250.0  # in Newton-Schulz
    gpus_per_node: int = 8
    node_gb_per_s: float = 350.0  # bus bandwidth of a collective within a node
    network_gb_per_s: float = 150.0  # and across nodes
    link_gb_per_s: float = 40.0  # from one GPU to other nodes
    latency_s: float = 10e-6  # for each hop of a collective


@dataclass(frozen=True)
class Work:
    global_batch: int
    flops_per_row: float
    cache_bytes_per_row: float
    parameters: int
    muon_shapes: list[tuple[int, ...]]
    newton_schulz_steps: int
    stage: int


def step_time(work: Work, hardware: Hardware, gpus: int, micro_batch: int) -> dict[str, float]:
    rows = math.ceil(work.global_batch / gpus)  # on the busiest rank
    micro_batches = micro_batch_count(work.global_batch, micro_batch, gpus)
    compute = rows * work.flops_per_row / (hardware.tflops * 1e12)

    is_one_node = gpus <= hardware.gpus_per_node
    bus = 1e9 * (hardware.node_gb_per_s if is_one_node else hardware.network_gb_per_s)
    link = 1e9 * (hardware.node_gb_per_s if is_one_node else hardware.link_gb_per_s)
    # A gather, or half an all-reduce, of all fp32 weights.
    trip = 4 * work.parameters * (gpus - 1) / gpus / bus + (gpus - 1) * hardware.latency_s
    overlap = _OVERLAPPED_SHARE * compute / micro_batches
    communication = {
        0: 2 * trip,
        1: max(0, 2 * trip - overlap) + trip,
        2: micro_batches * max(0, 2 * trip - overlap) + trip,
        3: micro_batches * max(0, 4 * trip - overlap),  # three gathers and a reduction
    }[work.stage]

    # A matrix is orthogonalised whole, so the rank with the largest may finish last.
    owners = gpus if work.stage else 1

    def busiest(costs: list[int]) -> float:
        return max([sum(costs) / owners, *costs])

    flops = work.newton_schulz_steps * busiest([newton_schulz_flops(shape) for shape in work.muon_shapes])
    optimizer = flops / (hardware.tf32_tflops * 1e12)
    if owners > 1:
        communication += 2 * 4 * busiest([math.prod(shape) for shape in work.muon_shapes]) / link

    seconds = compute + communication + optimizer
    return {
        "compute_s": compute,
        "communication_s": communication,
        "optimizer_s": optimizer,
        "step_s": seconds,
        "rows_per_s": work.global_batch / seconds,
        "read_mb_per_s": work.global_batch * work.cache_bytes_per_row / seconds / 1e6,
    }
