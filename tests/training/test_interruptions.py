"""Kills and signals, sent to real processes."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import runs
from flowlm.errors import FlowlmError
from flowlm.stopping import STOPPED_EXIT_CODE, Stopped
from flowlm.training.checkpoints import saved_steps

# Trains in one forked child after another, each killed at its next flush, rename or deletion of a file.
KILL_AT_EVERY_WRITE = """
import itertools, os, signal, sys
import deepspeed, runs
output, cache = sys.argv[1:]
runs.experiment(output, cache).check()
for countdown in itertools.count(1):
    if (child := os.fork()) == 0:
        calls = itertools.count(1)
        def fatal(real):
            def call(*args, **options):
                if next(calls) == countdown:
                    os.kill(os.getpid(), signal.SIGKILL)
                return real(*args, **options)
            return call
        for name in ("fsync", "rename", "replace", "rmdir"):
            setattr(os, name, fatal(getattr(os, name)))
        runs.train(output, cache)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status != -signal.SIGKILL:
        print(countdown)
        sys.exit(status)
"""


def test_a_kill_at_any_write_loses_nothing(tmp_path, cache, unbroken):
    env = {**os.environ, "PYTHONPATH": str(runs.TESTS), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", KILL_AT_EVERY_WRITE, tmp_path, cache]
    result = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True, timeout=400)
    assert int(result.stdout.split()[-1]) > 15  # kills
    runs.assert_identical(tmp_path, unbroken)
    assert (tmp_path / "model" / "model.safetensors").read_bytes() == (
        unbroken / "model" / "model.safetensors"
    ).read_bytes()


def wait_for_step(output, step, process):
    log = output / "metrics.jsonl"
    while not (log.exists() and log.read_text().count("\n") >= step):
        assert process.poll() is None
        time.sleep(0.05)


def test_signals_locks_and_orphans_on_two_ranks(tmp_path, cache, unbroken):
    options = ["train.steps=100000", "train.save_every=100000"]
    command = [
        sys.executable,
        "-m",
        "flowlm_launch",
        "train",
        "smoke",
        "--ranks=2",
        f"output={tmp_path}",
        f"cache.dir={cache}",
    ]
    step = 0
    for number, rank in [(signal.SIGUSR1, 1), (signal.SIGTERM, None), (signal.SIGKILL, None)]:
        launcher = psutil.Popen([*command, *options], env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
        try:
            wait_for_step(tmp_path, step + 3, launcher)
            workers = launcher.children()
            with pytest.raises(FlowlmError, match="another job is training"):
                runs.train(tmp_path, cache, *options)
            (launcher if rank is None else workers[rank]).send_signal(number)
            status = launcher.wait(120)
        finally:
            if launcher.poll() is None:
                launcher.kill()
        if number != signal.SIGKILL:
            step = saved_steps(tmp_path / "checkpoints")[-1]
            assert status == STOPPED_EXIT_CODE
            assert [row["step"] for row in runs.metrics(tmp_path)] == list(range(1, step + 1))
            assert len(list(tmp_path.glob(f"checkpoints/step-{step}/rank-*"))) == 2

    deadline = time.monotonic() + 60
    while any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers):
        assert time.monotonic() < deadline, "ranks outlived their launcher"
        time.sleep(0.05)
    with pytest.raises(Stopped):
        runs.train(tmp_path, cache, *options, "train.time_limit_minutes=0.000001")
    assert [row["step"] for row in runs.metrics(tmp_path)] == list(range(1, step + 2))
