"""Resuming, and what must never turn into a fresh start or another run."""

import json
import shutil

import pytest
import torch

import runs
from flowlm.errors import FlowlmError
from flowlm.evaluation.runner import Evaluation
from flowlm.methods.elf import ElfMethod
from flowlm.run_folder import RunFolder
from flowlm.stopping import Stopped
from flowlm.training import checkpoints
from flowlm.training.checkpoints import saved_steps


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.fixture
def at_step_8(tmp_path, cache):
    return runs.train(tmp_path / "run", cache, "train.steps=8")


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("recipe", ["smoke", "langflow-smoke"])
def test_resumed_equals_unbroken_in_bf16(tmp_path, cache, recipe, stage):
    options = [
        "train.precision=bf16",
        f"train.zero_stage={stage}",
        *["model.dropout=0.1"] * (recipe != "smoke"),
    ]
    whole = runs.train(tmp_path / "whole", cache, *options, recipe=recipe)
    with pytest.raises(Stopped, match="step 1 of 12"):
        runs.train(tmp_path / "broken", cache, *options, "train.time_limit_minutes=0.000001", recipe=recipe)
    runs.assert_identical(runs.train(tmp_path / "broken", cache, *options, recipe=recipe), whole)


def test_a_finished_run_is_left_alone(at_step_8, cache):
    files = [*at_step_8.glob("model/*.*"), *at_step_8.glob("checkpoints/*/*"), at_step_8 / "metrics.jsonl"]
    before = [file.stat().st_mtime_ns for file in files]
    runs.train(at_step_8, cache, "train.steps=8")
    assert [file.stat().st_mtime_ns for file in files] == before


@pytest.mark.parametrize("file", ["rank-00000.safetensors", "manifest.json"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_used(at_step_8, cache, unbroken, file, capsys):
    flip_a_byte(at_step_8 / "checkpoints" / "step-8" / file)
    runs.train(at_step_8, cache)
    assert "step-8 is damaged" in (said := capsys.readouterr().err)
    assert "Resuming from step 4" in said
    assert list(at_step_8.glob("checkpoints/damaged-step-8-*"))
    runs.assert_identical(at_step_8, unbroken)


def test_a_failed_resume_is_never_a_fresh_start(at_step_8, cache):
    log = (at_step_8 / "metrics.jsonl").read_bytes()
    for file in at_step_8.glob("checkpoints/*/*.safetensors"):
        flip_a_byte(file)
    for _ in range(2):
        with pytest.raises(FlowlmError, match=r"every checkpoint .* is damaged"):
            runs.train(at_step_8, cache)
    shutil.rmtree(at_step_8 / "checkpoints")
    with pytest.raises(FlowlmError, match="checkpoints are gone"):
        runs.train(at_step_8, cache)
    assert (at_step_8 / "metrics.jsonl").read_bytes() == log


def test_a_checkpoint_of_a_later_release_is_not_taken_for_damage(at_step_8, cache):
    manifest = at_step_8 / "checkpoints" / "step-8" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(FlowlmError, match="upgrade flowlm"):
        runs.train(at_step_8, cache)
    assert saved_steps(at_step_8 / "checkpoints") == [4, 8]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (["optimizer.lr=0.1", "seed=3"], r"seed \(42 -> 3\), optimizer.lr \(0.003 -> 0.1\)"),
        (["train.global_batch=5"], "train.global_batch"),
        (["train.precision=bf16"], "train.precision"),
        (["data.train.limit=90"], "data.train"),
        (["teacher.model=synthetic:qwen3-encoder"], "teacher.model"),
        (["train.steps=6"], "cannot shrink to 6"),
        (["elastic.canvases=[96]"], r"elastic \(None -> 'on'\)"),
    ],
)
def test_other_settings_are_refused_by_key(unbroken, cache, changes, named):
    config = (unbroken / "config.yaml").read_text()
    with pytest.raises(FlowlmError, match=named):
        runs.train(unbroken, cache, *changes)
    assert (unbroken / "config.yaml").read_text() == config


def test_more_steps_leave_the_schedules_where_they_were(tmp_path, cache):
    options = ["optimizer.decay_fraction=0.5", "optimizer.final_lr_fraction=0.1", "repa.end_fraction=0.5"]
    runs.train(tmp_path, cache, *options, "train.steps=8")
    log = runs.metrics(runs.train(tmp_path, cache, *options, "train.steps=10"))
    shares = [0, 0.5, 1, 1, 1, 0.775, 0.55, 0.325, 0.1, 0.1]
    assert [row["lr"] for row in log] == pytest.approx([0.003 * share for share in shares])
    assert ["loss_repa" in row for row in log] == [True] * 4 + [False] * 6
    assert json.loads((tmp_path / "model" / "config.json").read_text())["source"]["step"] == 10


def test_the_keep_policy(tmp_path, cache):
    RunFolder(tmp_path).pin("step-3", "a test")
    runs.train(tmp_path, cache, "train.save_every=2", "train.keep_last=1", "train.keep_epochs=[0.75]")
    assert saved_steps(tmp_path / "checkpoints") == [3, 7, 12]  # an epoch is 9.6 steps


def test_a_failed_save_stops_the_run_and_spoils_nothing(at_step_8, cache, unbroken, monkeypatch):
    def disk_full(path):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "flush_to_disk", disk_full)
        with pytest.raises(FlowlmError, match="No space left"):
            runs.train(at_step_8, cache)
    assert saved_steps(at_step_8 / "checkpoints") == [4, 8]
    runs.assert_identical(runs.train(at_step_8, cache), unbroken)
    assert not list(at_step_8.glob("checkpoints/.*"))


def test_a_failed_save_is_tried_again_at_once_and_the_run_stops(tmp_path, cache, monkeypatch):
    failures, real = [OSError(28, "No space left on device")], checkpoints.flush_to_disk

    def fails_once(path):
        if failures:
            raise failures.pop()
        real(path)

    monkeypatch.setattr(checkpoints, "flush_to_disk", fails_once)
    with pytest.raises(Stopped):
        runs.train(tmp_path, cache, "train.steps=9999", "train.save_every=9999", "train.keep_epochs=[0.25]")
    assert saved_steps(tmp_path / "checkpoints") == [len(runs.metrics(tmp_path))]


def test_a_passing_read_error_does_not_condemn_a_checkpoint(at_step_8, cache, monkeypatch):
    def stale(path):
        raise OSError(116, "Stale file handle")

    monkeypatch.setattr(checkpoints, "file_checksum", stale)
    with pytest.raises(FlowlmError, match="Stale file handle"):
        runs.train(at_step_8, cache)
    assert saved_steps(at_step_8 / "checkpoints") == [4, 8]


def test_a_failing_evaluation_does_not_cost_the_save_of_its_step(tmp_path, cache, unbroken, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Evaluation, "generate", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            runs.train(tmp_path, cache, "train.eval_every=8")
    assert saved_steps(tmp_path / "checkpoints") == [4, 8]
    runs.assert_identical(runs.train(tmp_path, cache), unbroken)


def test_weights_are_as_readable_as_the_files_beside_them(unbroken):
    modes = {file.stat().st_mode for file in [*unbroken.glob("model/*.*"), *unbroken.glob("checkpoints/*/*")]}
    assert len(modes) == 1


def spoil_steps(monkeypatch, numbers):
    forward = ElfMethod.forward

    def spoiled(self, batch, draws):
        sums = forward(self, batch, draws)
        return sums | {"flow": sums["flow"] * float("nan")} if batch.step.number in numbers else sums

    monkeypatch.setattr(ElfMethod, "forward", spoiled)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_non_finite_step_is_skipped_and_counted(tmp_path, cache, monkeypatch, stage):
    spoil_steps(monkeypatch, {3})
    runs.train(tmp_path, cache, f"train.zero_stage={stage}", "train.steps=6", "train.keep_every=1")
    log = runs.metrics(tmp_path)
    assert [row["skipped_steps"] for row in log] == [0, 0, 0, 1, 1, 1]
    assert [row["grad_norm"] is None for row in log] == [False, False, False, True, False, False]
    torch.testing.assert_close(runs.saved(tmp_path, 4), runs.saved(tmp_path, 3), rtol=0, atol=0)
    assert all(tensor.isfinite().all() for tensor in runs.saved(tmp_path)["weights"].values())


def test_several_non_finite_steps_stop_the_run_before_a_save(tmp_path, cache, monkeypatch):
    spoil_steps(monkeypatch, range(5, 12))
    with pytest.raises(FlowlmError, match="not finite for 5 steps in a row"):
        runs.train(tmp_path, cache)
    assert saved_steps(tmp_path / "checkpoints") == [4]


@pytest.mark.parametrize("stage", [1, 3])
def test_measuring_during_training_does_not_change_it(tmp_path, cache, stage):
    options = [
        "data.validation={fraction: 0.2}",
        "data.group_similar=false",
        f"train.zero_stage={stage}",
        "train.steps=6",
    ]
    quiet = runs.train(tmp_path / "quiet", cache, *options, "train.validate_every=null")
    measured = runs.train(
        tmp_path / "measured", cache, *options, "train.validate_every=2", "train.eval_every=3"
    )
    torch.testing.assert_close(runs.saved(measured), runs.saved(quiet), rtol=0, atol=0)
    log = runs.metrics(measured)
    assert [row["step"] for row in log if "eval_pass@1" in row] == [3, 6]
    first, second, third = (row["validation_loss"] for row in log if "validation_loss" in row)
    assert first > second > third


def test_a_stage_starts_from_another_run_s_ema(tmp_path, cache, unbroken):
    earlier = shutil.copytree(unbroken, tmp_path / "earlier")
    init = [f"init.run={earlier}", "init.step=8", "init.ema=0.99"]
    later = runs.train(tmp_path / "later", cache, *init, "train.steps=1")  # its one step has a rate of 0
    for kind in ("weights", "ema-0.9", "ema-0.99"):
        torch.testing.assert_close(
            runs.saved(later)[kind], runs.saved(earlier, 8)["ema-0.99"], rtol=0, atol=0
        )
    runs.train(earlier, cache, "train.steps=16", "train.keep_last=1")
    assert saved_steps(earlier / "checkpoints") == [8, 16]
    with pytest.raises(FlowlmError, match=r"model.heads \(2 there, 4 here\)"):
        runs.train(tmp_path / "other", cache, *init, "model.heads=4")


def test_wandb_works_offline_under_one_id(tmp_path, cache):
    for steps in (2, 4):
        runs.train(tmp_path, cache, "wandb={project: test, mode: offline}", f"train.steps={steps}")
    logs = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{(tmp_path / 'wandb-id').read_text()}.wandb"}
    assert all(b"loss_flow" in log.read_bytes() for log in logs)


def test_wandb_cannot_stop_training(tmp_path, cache, unbroken, monkeypatch, capsys):
    monkeypatch.setattr("wandb.init", lambda **_: 1 / 0)
    runs.assert_identical(runs.train(tmp_path, cache, "wandb.project=test"), unbroken)
    assert "wandb failed" in capsys.readouterr().err
