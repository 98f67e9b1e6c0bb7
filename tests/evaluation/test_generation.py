import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import flowlm
import runs
from flowlm.diffusion.path import FlowPath
from flowlm.errors import FlowlmError
from flowlm.evaluation.report.runs import Evaluated
from flowlm.methods.elf_generator import ElfGenerator
from flowlm.methods.elf_sampling import SamplerConfig
from flowlm.models.elf import ElfNetwork
from flowlm_launch import stages

PROMPTS = ["2 + 2?", "Tom has 3 pens and buys 4 more.", "Why?", "2 + 2?"]


@pytest.fixture(scope="module")
def model_folder(unbroken, tmp_path_factory):
    """Shaken, so that its output depends visibly on the noise."""
    folder = shutil.copytree(unbroken / "model", tmp_path_factory.mktemp("shaken") / "model")
    torch.manual_seed(0)
    weights = {
        name: t + 0.2 * torch.randn_like(t) for name, t in load_file(folder / "model.safetensors").items()
    }
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def model(model_folder):
    return flowlm.load(model_folder, precision="fp32")


@pytest.mark.parametrize(
    "sampler", [{}, {"early_stop": False}, {"renoise": True, "grid": "power"}, {"reg": False}], ids=str
)
def test_a_sample_does_not_depend_on_its_neighbours(model, sampler):
    together = model.generate(PROMPTS, seed=1, **sampler)
    assert model.generate(PROMPTS, seed=1, batch=1, **sampler) == together
    assert model.generate(PROMPTS[1], seed=1, **sampler) == together[1]
    assert len({*together, *model.generate(PROMPTS, seed=2, **sampler)}) == 8


@pytest.mark.parametrize(
    ("sampler", "calls", "length"),
    [
        ({"nfe": 2}, 2, 125),
        ({"nfe": 7, "early_stop": False}, 7, 125),
        ({"nfe": 5, "reg": False}, 5, 124),
        ({"nfe": 4, "cfg": 2}, 7, 125),
    ],
)
def test_the_network_is_called_as_often_as_reported(model, sampler, calls, length):
    lengths = []
    with model.sampler.network.blocks[0].register_forward_hook(
        lambda _, inputs, __: lengths.append(inputs[0].shape[1])
    ):
        model.generate("2 + 2?", **sampler)
    assert lengths == [length] * calls
    assert model.sampler_config(sampler).network_calls == calls


@pytest.mark.parametrize(("nfe", "published"), [(4, 0.060), (16, 0.077), (64, 0.081)])
def test_the_mean_exit_time(nfe, published):
    exits = [SamplerConfig(nfe=nfe).times(FlowPath(), seed)[-1] for seed in range(1000)]
    assert np.mean(exits) == pytest.approx(published, abs=0.002)


def test_the_other_grids():
    def times(**settings):
        return SamplerConfig(nfe=6, **settings).times(FlowPath(), 0)

    assert times(grid="uniform", early_stop=False) == pytest.approx([0, 0.2, 0.4, 0.6, 0.8])
    assert times(grid="uniform", rho=2.5) == pytest.approx(np.arange(5) / 14)
    assert times(grid="power") == pytest.approx(times()[-1] * np.sqrt(np.arange(5) / 4))


def test_a_prompt_is_never_cut_silently(model, model_folder, tmp_path, cache):
    with pytest.raises(FlowlmError, match="prompt 1 has 218 tokens"):
        model.generate(["short", "x" * 200])
    (tmp_path / "long.jsonl").write_text(json.dumps({"question": "x" * 200, "answer": "1"}) + "\n")
    options = [f"eval.main.data={tmp_path / 'long.jsonl'}"]
    with pytest.raises(FlowlmError, match=r"problem 0 has 218 tokens.*cut_prompts_at"):
        evaluate(tmp_path, cache, model_folder, *options)
    assert (
        scores(evaluate(tmp_path, cache, model_folder, *options, "eval.main.cut_prompts_at=50"))["settings"][
            "cut_prompts_at"
        ]
        == 50
    )


def evaluate(output, cache, model, *overrides, share=None):
    experiment = runs.experiment(output, cache, "eval.main.analysis=null", *overrides)
    stages.evaluate(experiment, 1, share, model=model and str(model))
    return output / "eval" / "main"


def scores(folder):
    return json.loads((folder / "scores.json").read_text())


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: calls.append(args) or real(*args, **options))
    return calls


def test_shares_batches_and_restarts_give_the_same_samples(model_folder, tmp_path, cache, monkeypatch):
    seeds = "eval.main.seeds=[1, 2, 3]"
    encodings = count_calls(monkeypatch, ElfGenerator, "latents")
    whole = evaluate(tmp_path / "whole", cache, model_folder, seeds)
    assert len(encodings) == 1

    for task in (2, 0):
        split = evaluate(
            tmp_path / "split", cache, model_folder, seeds, "eval.main.batch=2", share=stages.Share(task, 3)
        )
    assert not (split / "scores.json").exists()
    part = next(split.glob(".parts/*/*.jsonl"))
    part.write_bytes(part.read_bytes()[:-9])  # as a kill leaves it
    evaluate(tmp_path / "split", cache, model_folder, seeds)
    assert (split / "samples.jsonl").read_text() == (whole / "samples.jsonl").read_text()

    calls = count_calls(monkeypatch, ElfNetwork, "forward")
    evaluate(tmp_path / "split", cache, model_folder, "eval.main.seeds=[1, 2, 3, 4]")
    assert len(calls) == 4  # one more seed, at 4 NFE


def test_a_sweep_records_what_lies_behind_each_score(unbroken, tmp_path, cache):
    run = shutil.copytree(unbroken, tmp_path / "run")
    folder = evaluate(run, cache, None, "eval.main.sweep=[{nfe: [2, 3], ema: [0, 0.99]}, {guidance: [1.5]}]")
    recorded = {path.parent.name: scores(path.parent)["settings"] for path in folder.rglob("scores.json")}
    assert {name: (s["checkpoint"], s["ema"], s["nfe"], s["guidance"]) for name, s in recorded.items()} == {
        "main": ("step-12", 0.9, 4, 3),
        "guidance=1.5": ("step-12", 0.9, 4, 1.5),
        **{f"nfe={nfe},ema={ema}": ("step-12", ema, nfe, 3) for nfe in (2, 3) for ema in (0, 0.99)},
    }


def test_a_report_leaves_out_a_sweep_of_another_model(unbroken, model_folder, tmp_path, cache):
    folder = evaluate(tmp_path, cache, unbroken / "model", "eval.main.sweep={nfe: [2]}")
    assert len(Evaluated.read(evaluate(tmp_path, cache, unbroken / "model")).variants) == 2
    evaluate(tmp_path, cache, model_folder)
    assert len(Evaluated.read(folder).variants) == 1
