"""Running the smoke recipe, and comparing what runs leave."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from flowlm.run_folder import RunFolder
from flowlm_launch.experiment import Experiment
from flowlm_launch.recipe import load_recipe
from flowlm_launch.run_weights import find_checkpoint
from flowlm_launch.train_stage import train_stage

TESTS = Path(__file__).parent


def experiment(output, cache, *overrides, recipe="smoke"):
    return Experiment(load_recipe(recipe, [f"output={output}", f"cache.dir={cache}", *overrides]))


def train(output, cache, *overrides, recipe="smoke"):
    train_stage(experiment(output, cache, *overrides, recipe=recipe))
    return Path(output)


def train_recipe(recipe, output, cache, *overrides):
    train(output, cache, *overrides, recipe=recipe)


def saved(output, step=None):
    """Every tensor of a checkpoint that covers all parameters, by kind and name."""
    checkpoint = find_checkpoint(RunFolder(Path(output)), step)
    return {kind: checkpoint.whole(kind) for kind in checkpoint.kinds if kind != "second_moment"}


def metrics(output):
    return [json.loads(line) for line in (Path(output) / "metrics.jsonl").read_text().splitlines()]


def assert_identical(output, other):
    torch.testing.assert_close(saved(output), saved(other), rtol=0, atol=0)
    losses = [
        [{k: v for k, v in row.items() if k == "step" or "loss" in k} for row in metrics(o)]
        for o in (output, other)
    ]
    assert losses[0] == losses[1]


def assert_same_update(actual, expected, start, limit=1e-3):
    """Tensor by tensor, relative to how far training moved it."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name] - tensor).norm() <= limit * (tensor - start[name]).norm(), name


def on_ranks(count, calls):
    """Make each `(module, function, *arguments)` call on `count` ranks. One launch serves them all."""
    script = (
        "import importlib, json, sys\n"
        "for module, function, *arguments in json.loads(sys.argv[1]):\n"
        "    getattr(importlib.import_module(module), function)(*arguments)"
    )
    with tempfile.TemporaryDirectory() as folder:
        env = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, [TESTS, TESTS / "training"])),
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
            "FLOWLM_MEETING_FILE": f"{folder}/store",
        }
        command = [sys.executable, "-c", script, json.dumps(calls, default=str)]
        workers = [
            subprocess.Popen(command, env={**env, "RANK": str(r), "LOCAL_RANK": str(r)}) for r in range(count)
        ]
        try:
            assert [worker.wait(timeout=400) for worker in workers] == [0] * count
        finally:
            for worker in workers:
                worker.kill()
