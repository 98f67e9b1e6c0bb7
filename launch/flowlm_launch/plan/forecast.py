"""A recipe's rows, storage, memory and time, as JSON-like figures."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from flowlm.training.micro_batch import USABLE_SHARE, StateMemory, largest_fitting
from flowlm_launch.bench.results import nearest_training_result
from flowlm_launch.experiment import Experiment
from flowlm_launch.plan.dry_run import activation_bytes, training_step
from flowlm_launch.plan.scaling import GPU_COUNTS, Hardware, Work, step_time
from flowlm_prep.cache import free_bytes

_SAMPLED_STEPS = 16


def _cache(experiment: Experiment) -> dict[str, Any]:
    jobs, train = experiment.cache_jobs(), experiment.tokens.splits["train"]
    # Measuring runs the frozen model, so the training split stands for the others.
    per_row = {job.name: job.bytes_per_row() for job in jobs if job.tokens is train}
    return {
        "bytes_per_row": per_row,
        "bytes": sum(per_row[job.name] * len(job.tokens) for job in jobs),
        "bytes_to_write": sum(per_row[job.name] * job.missing_rows() for job in jobs),
        "free_bytes": free_bytes(experiment.cache_dir),
        "live": sorted(experiment.features().keys() - per_row.keys()),
    }


def _memory(
    experiment: Experiment, state: StateMemory, activations: Callable[[int], float], hardware: Hardware
) -> dict[str, Any]:
    config, room = experiment.recipe.train, USABLE_SHARE * hardware.memory_gb * 1e9
    share = math.ceil(config.global_batch / state.ranks)
    if config.micro_batch == "auto":
        rows = largest_fitting(lambda n: state.resident + activations(n), state.resident, room, share) or 1
    else:
        rows = min(config.micro_batch, share)
    peak = max(state.resident + activations(rows), state.during_update)
    return {
        "gpus": state.ranks,
        "zero_stage": state.stage,
        "micro_batch": rows,
        "state_gb": state.resident / 1e9,
        "peak_gb": peak / 1e9,
        "fits": bool(peak <= room),
    }


def forecast(experiment: Experiment) -> dict[str, Any]:
    recipe, config, optimizer = experiment.recipe, experiment.recipe.train, experiment.recipe.optimizer
    rows = {name: len(split) for name, split in experiment.tokens.splits.items()}
    steps = config.total_steps(rows["train"])
    with torch.device("meta"):
        method = experiment.method(steps)
    shapes = [tuple(parameter.shape) for parameter in method.parameters()]
    sizes = list(map(math.prod, shapes))
    # Consecutive steps share an epoch's shuffle; their numbers span the run, over which terms may end.
    numbers = np.linspace(0, steps - 1, min(steps, _SAMPLED_STEPS)).astype(int).tolist()
    sampled = [
        replace(training_step(experiment, index, config.global_batch), number=number)
        for index, number in enumerate(numbers)
    ]
    cache = _cache(experiment)
    work = Work(
        global_batch=config.global_batch,
        flops_per_row=float(np.mean([method.flops(method.augment(step)) for step in sampled]))
        / config.global_batch,
        cache_bytes_per_row=sum(cache["bytes_per_row"].values()),
        parameters=sum(sizes),
        muon_shapes=list(filter(optimizer.takes_muon, shapes)),
        newton_schulz_steps=optimizer.newton_schulz_steps,
        stage=config.zero_stage,
    )

    hardware = Hardware()
    bench = nearest_training_result(experiment.cache_dir, work.flops_per_row, experiment.precision)
    if bench is not None:
        bench["device_hours"] = steps * work.global_batch * work.flops_per_row / bench["tflops"] / 1e12 / 3600
        if bench["memory_gb"] is not None:
            hardware = Hardware(bench["device"], bench["memory_gb"], bench["tflops"])

    activations = activation_bytes(experiment)
    memory = [
        _memory(experiment, StateMemory(sizes, len(optimizer.ema), stage, gpus), activations, hardware)
        for gpus in GPU_COUNTS
        for stage in range(4)
    ]
    scaling = []
    for layout in (layout for layout in memory if layout["zero_stage"] == config.zero_stage):
        time = step_time(work, hardware, layout["gpus"], layout["micro_batch"])
        hours = steps * time["step_s"] / 3600
        scaling.append({"gpus": layout["gpus"], **time, "hours": hours, "gpu_hours": hours * layout["gpus"]})
    return {
        "rows": rows,
        "steps": steps,
        "global_batch": config.global_batch,
        "epochs": steps * config.global_batch / rows["train"],
        "parameters": work.parameters,
        "tflop_per_row": work.flops_per_row / 1e12,
        "zero_stage": config.zero_stage,
        "cache": {"dir": recipe.cache.dir, **cache},
        "checkpoint_bytes": 4 * work.parameters * (3 + len(optimizer.ema))
        - 4 * sum(map(math.prod, work.muon_shapes)),  # Muon keeps no second moment
        "output_free_bytes": free_bytes(experiment.folder.path),
        "bench": bench,
        "calculated": {"hardware": asdict(hardware), "memory": memory, "scaling": scaling},
    }
