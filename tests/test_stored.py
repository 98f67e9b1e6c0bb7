"""What earlier releases stored still opens, whole. Each folder of tests/stored is never rewritten."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import flowlm
import runs
from flowlm.data.shards import ShardReader
from flowlm.evaluation.scoring import read_scores
from flowlm_prep.cache import bad_shards

RELEASES = sorted(path.parent for path in (Path(__file__).parent / "stored").glob("*/expected.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


def last_prediction(name):
    model = flowlm.load(name, precision="fp32")
    *_, last = model.walk(model.encode(["0"], [model.prompter.prompt_ids("ab")]), model.sampler_config({}), 0)
    return last.prediction.flatten()[-40:].tolist()


def test_shards_are_found_and_hold_the_same_features(stored):
    jobs = runs.experiment("elf", "shards", recipe="elf.yaml").cache_jobs()
    assert not bad_shards(jobs)
    for job in jobs:
        row_ids = np.arange(len(job.tokens))
        rows = job.tokens.read(row_ids)
        live = job.feature(rows).cpu()
        assert (
            ShardReader(job.shards).fetch(row_ids, rows, torch.device("cpu"))() - live
        ).norm() < 0.025 * live.norm()


@pytest.mark.skipif(torch.cuda.is_available(), reason="recorded on a CPU, and a GPU draws other noise")
@pytest.mark.parametrize("name", ["elf", "langflow"])
def test_a_model_samples_and_a_run_continues_as_they_did(stored, name):
    assert last_prediction(name) == pytest.approx(stored[name]["prediction"], abs=1e-4)
    assert read_scores(Path(name, "eval", "main"))["settings"]["step"] == 3
    log = runs.metrics(runs.train(name, "shards", "train.steps=6", recipe=f"{name}.yaml"))
    assert [row["loss"] for row in log] == pytest.approx(stored[name]["losses"], rel=1e-4)
