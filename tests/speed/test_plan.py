import json
from dataclasses import replace

import pytest
import torch

import runs
from flowlm_launch.bench.results import record_results
from flowlm_launch.cli import main
from flowlm_launch.plan import forecast as forecast_module
from flowlm_launch.plan.dry_run import PeakBytes, activation_bytes
from flowlm_launch.plan.scaling import Hardware, Work, step_time
from flowlm_prep.cache import cache as write_cache


@pytest.fixture
def plan(tmp_path, capsys):
    def run(cache, *overrides, recipe="smoke"):
        paths = [f"output={tmp_path / 'run'}", f"cache.dir={cache}", "--json", str(tmp_path / "plan.json")]
        assert main(["plan", recipe, *overrides, *paths]) == 0
        return json.loads((tmp_path / "plan.json").read_text()), capsys.readouterr().out

    return run


@pytest.mark.parametrize("codec", ["compact", "bf16"])
def test_the_cache_size_is_known_within_5_percent_before_caching(plan, tmp_path, shared_data, codec):
    source = f"data.train={{path: {shared_data / 'gsm8k' / 'train.jsonl'}, limit: 150}}"
    overrides = source, "data.canvas=800", "data.validation={fraction: 0.1}", f"cache.codec={codec}"
    predicted = plan(tmp_path, *overrides)[0]["cache"]
    assert not list(tmp_path.glob("*/*.tar"))
    write_cache(runs.experiment(tmp_path, tmp_path, *overrides).cache_jobs())
    real = sum(
        file.stat().st_size for pattern in ("*/*.tar", "*/*.index.npy") for file in tmp_path.glob(pattern)
    )
    assert predicted["bytes"] == predicted["bytes_to_write"] == pytest.approx(real, rel=0.05)


def test_the_plan_agrees_with_the_run(plan, cache, unbroken):
    figures, text = plan(cache)
    assert (figures["rows"], figures["steps"]) == ({"train": 96}, len(runs.metrics(unbroken)))
    assert figures["parameters"] == sum(tensor.numel() for tensor in runs.saved(unbroken)["weights"].values())
    (file,) = unbroken.glob("checkpoints/step-12/*.safetensors")
    header = 8 + int.from_bytes(file.read_bytes()[:8], "little")
    assert figures["checkpoint_bytes"] == file.stat().st_size - header
    logged = [row["tflops_per_device"] / row["rows_per_s"] for row in runs.metrics(unbroken)]
    assert figures["tflop_per_row"] == pytest.approx(sum(logged) / len(logged))
    assert figures["cache"]["bytes_to_write"] == 0
    assert "calculated, not measured" in text and "assumed" in text


def test_a_method_without_a_cache(plan, cache):
    figures, text = plan(cache, recipe="langflow-smoke")
    assert figures["cache"]["bytes"] == 0 and "no features are stored" in text
    assert [row["gpus"] for row in figures["calculated"]["scaling"]] == [2**n for n in range(9)]


def test_a_gpu_s_bench_results_replace_the_assumptions_and_a_full_disk_shows(plan, tmp_path, monkeypatch):
    for device, memory, tflops in (("CPU", None, 0.1), ("Some GPU", 40.0, 123.0)):
        training = {"tflop_per_row": 1.0, "tflops_without_optimizer": tflops}
        about = {"device": device, "memory_gb": memory, "size": "b", "precision": "fp32"}
        record_results(tmp_path, {**about, "training": training})
    monkeypatch.setattr(forecast_module, "free_bytes", lambda _: 1000)
    figures, text = plan(tmp_path, "teacher.live=true")
    assert figures["calculated"]["scaling"][0]["compute_s"] == pytest.approx(
        10 * figures["tflop_per_row"] / 123
    )
    assert figures["cache"]["live"] == ["teacher"]
    assert "Scaling on Some GPU" in text and "assumed" not in text and "NOT ENOUGH ROOM" in text


def test_peak_bytes_counts_storages_while_they_live():
    before = torch.ones(1000)
    with PeakBytes() as memory:
        first = before.view(10, 100).add_(1) + 1
        second = (first.T * 2)[:1]
        del first
        second + 1
    assert memory.peak == 8000


def test_activation_checkpointing_shows_in_the_memory(tmp_path, cache):
    plain, recomputed = (
        activation_bytes(
            runs.experiment(tmp_path, cache, "model.depth=4", f"train.activation_checkpointing={on}")
        )
        for on in (False, True)
    )
    assert recomputed(50) < plain(50) / 2


def test_the_scaling_model_by_hand():
    hardware = Hardware(tflops=1, tf32_tflops=1, node_gb_per_s=1, latency_s=0)
    work = Work(8, 1e12, 1e6, 10**9, [(1000, 1000)], 5, stage=1)
    newton_schulz = 5 * 6e9 / 1e12
    assert step_time(work, hardware, 1, 4)["step_s"] == pytest.approx(8 + newton_schulz)
    # Two GPUs: 4 s of compute; three trips of 2 s, less 1 s overlapped; the matrix there and back.
    two = step_time(work, hardware, 2, 2)
    assert two["step_s"] == pytest.approx(4 + (6 - 1) + 0.008 + newton_schulz)
    assert two["read_mb_per_s"] == pytest.approx(8 / two["step_s"])
    waits = [step_time(replace(work, stage=stage), hardware, 2, 2)["communication_s"] for stage in (1, 2, 3)]
    assert waits == sorted(set(waits))
