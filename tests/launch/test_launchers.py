"""Every launcher runs the same entry point, to the weights of an unbroken run on one rank."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from flowlm.errors import FlowlmError
from flowlm.stopping import Stopped
from flowlm_launch import launchers

TWO_NODES = "deepspeed --hostfile hosts --no_ssh --master_addr 127.0.0.1 --node_rank {} --module"
LAUNCHES = {
    "deepspeed": ["deepspeed --num_gpus 2 --module"],
    "deepspeed on two nodes": [TWO_NODES.format(0), TWO_NODES.format(1)],
    "torchrun": ["torchrun --nproc-per-node 2 -m"],
    "accelerate": ["accelerate launch --use_deepspeed --num_processes 2 -m"],
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_launcher_trains_on_two_ranks(name, loopback, cache, assert_as_unbroken):
    Path("hosts").write_text("n1 slots=1\nn2 slots=1\n")
    if name != "deepspeed":  # that one starts from nothing, as a new user would
        Path("cache").symlink_to(cache)
    commands = [shlex.split(f"{launcher} flowlm_launch train smoke") for launcher in LAUNCHES[name]]
    nodes = [subprocess.Popen(command, start_new_session=True) for command in commands]
    try:
        assert [node.wait(timeout=400) for node in nodes] == [0] * len(nodes)
    finally:
        for node in nodes:
            if node.poll() is None:
                os.killpg(node.pid, signal.SIGKILL)
    assert_as_unbroken("runs/smoke")
    assert len(list(Path("runs/smoke/checkpoints/step-12").glob("*.safetensors"))) == 2


def adopted(monkeypatch, **variables):
    monkeypatch.setattr(os, "environ", variables)
    launchers.adopt_launcher_environment()
    return variables


STEP = {"SLURM_STEP_NUM_TASKS": "16", "SLURM_PROCID": "11", "SLURM_LOCALID": "3", "SLURM_CPUS_PER_TASK": "12"}


def test_srun_tasks_become_ranks(monkeypatch):
    env = adopted(monkeypatch, **STEP)
    assert launchers.rank_and_count() == (11, 16)
    assert (env["LOCAL_RANK"], env["OMP_NUM_THREADS"]) == ("3", "12")


def test_a_launcher_inside_srun_keeps_its_ranks(monkeypatch):
    env = adopted(monkeypatch, **STEP, RANK="40", WORLD_SIZE="128", LOCAL_RANK="0")
    assert launchers.rank_and_count() == (40, 128)
    assert "FLOWLM_LAUNCH_ID" not in env


def test_a_batch_shell_is_one_process(monkeypatch):
    adopted(monkeypatch, SLURM_NTASKS="16", SLURM_PROCID="0")
    assert not launchers.is_launched()


@pytest.mark.parametrize(("name", "outcome"), [("TERM", Stopped), ("USR1", Stopped), ("KILL", FlowlmError)])
def test_ranks_that_die_of_a_stop_signal_count_as_stopped(name, outcome, monkeypatch, tmp_path):
    rank = tmp_path / "rank"
    rank.write_text(f"#!/bin/sh\nkill -s {name} $$\n")
    rank.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(rank))
    monkeypatch.setattr(launchers, "_GRACE_SECONDS", 0)
    with pytest.raises(outcome):
        launchers.launch(["cache"], 2)
