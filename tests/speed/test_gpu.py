"""The paths that only a GPU takes."""

import math

import numpy as np
import pytest
import torch

import runs
from flowlm.compilation import compiled
from flowlm.cuda_graphs import Graphed
from flowlm.methods.interface import objective
from flowlm.models.attention import attend, attending_with, backend_seconds
from flowlm.training.micro_batch import gpu_peak_bytes
from flowlm_launch.bench.check import measure_check
from flowlm_launch.bench.runner import measure_here
from flowlm_launch.bench.training import training_split
from flowlm_launch.bench.workload import workload
from flowlm_prep.cache import cache as write_cache

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


@pytest.mark.parametrize("width", [64, 66, 80])
def test_every_backend_agrees_with_fp32(gpu, width):
    qkv = torch.randn(3, 2, 1037, 16, width, device=gpu).bfloat16().requires_grad_()

    def both_ways(dtype):
        result = attend(*qkv.to(dtype)).float()
        return result, torch.autograd.grad(result.square().sum(), qkv)[0].float()

    exact, backends = both_ways(torch.float32), backend_seconds(gpu, torch.bfloat16, 1037, 16, width)
    assert backends
    for backend in ("auto", *backends):
        with attending_with(backend):
            for ours, truth in zip(both_ways(torch.bfloat16), exact, strict=True):
                assert (ours - truth).norm() < 0.02 * truth.norm(), backend


@pytest.mark.parametrize("size", ["b", "m", "l"])
def test_the_compiled_bf16_step_agrees_with_fp32(options, size):
    result = measure_check(options(size))
    assert result["passed"], result


def test_a_compiled_micro_batch_never_waits_for_the_gpu(options):
    with workload(options("b", "model.depth=2", "repa.depth=1"), 10) as load, compiled(True):
        load.write_features()
        method = load.student()
        try:
            for batch in training_split(load).alone(10).training_batches(method, 0, range(4), 10):
                objective(method(batch, method.draw(batch)), method.terms(batch.step)).backward()
                torch.cuda.set_sync_debug_mode("error")
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad.isfinite().all() for parameter in method.parameters())


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_compiled_training_with_odd_widths_equals_eager(tmp_path, cache, unbroken, stage):
    overrides = f"train.zero_stage={stage}", "train.compile=true", "train.micro_batch=auto", "train.steps=4"
    actual, expected = (
        runs.saved(o, 4)["momentum"] for o in (runs.train(tmp_path, cache, *overrides), unbroken)
    )
    runs.assert_same_update(actual, expected, dict.fromkeys(expected, 0))


def test_running_out_of_memory_is_survived(gpu):
    held = torch.cuda.memory_allocated(gpu)
    assert gpu_peak_bytes(lambda: torch.empty(1 << 40, device=gpu), gpu) == math.inf
    assert gpu_peak_bytes(lambda: torch.empty(1 << 24, device=gpu), gpu) - held == pytest.approx(
        1 << 26, rel=0.1
    )


def test_a_graph_follows_its_inputs_and_their_shapes(gpu):
    weight = torch.randn(8, 8, device=gpu)
    graphed = Graphed(lambda x: (x @ weight).relu())
    inputs = [torch.randn(rows, 8, device=gpu) for rows in (4, 4, 3, 4)]
    torch.testing.assert_close([graphed(x) for x in inputs], [(x @ weight).relu() for x in inputs])


def test_features_encoded_on_the_side_stream_are_the_model_s(tmp_path, gpu):
    experiment = runs.experiment(tmp_path, tmp_path, "cache.batch_tokens=448")
    write_cache(experiment.cache_jobs())
    row_ids = np.arange(96)
    rows, sources = experiment.tokens.splits["train"].read(row_ids), experiment.feature_sources()["train"]
    for name, feature in experiment.features().items():
        live, stored = feature(rows), sources[name].fetch(row_ids, rows, gpu)()
        assert (stored - live).norm() < max(feature.BLOCKS.values()) * live.norm()


def test_bench_sees_the_gpu_s_kernels(options):
    results = measure_here(
        options("tiny", "train.micro_batch=auto"), ["training", "plain", "caching", "sampling"]
    )
    kinds = ("matrix products", "attention", "elementwise", "head", "optimizer")
    assert all(results["training"]["breakdown_seconds"][kind] > 0 for kind in kinds)
