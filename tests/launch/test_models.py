"""Exported and imported models."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import elf_reg_golden as golden
import flowlm
import runs
from flowlm.model_folder import read_method_weights
from flowlm.models.published import from_published
from flowlm_launch.cli import main


def test_any_checkpoint_and_ema_exports_without_training_only_parts(unbroken, tmp_path):
    assert main(["export", str(unbroken), "--step=4", "--ema=0.99", f"--out={tmp_path / 'model'}"]) == 0
    saved = runs.saved(unbroken, 4)["ema-0.99"]
    expected = {
        name.removeprefix("network."): tensor for name, tensor in saved.items() if not name.startswith("repa")
    }
    torch.testing.assert_close(load_file(tmp_path / "model" / "model.safetensors"), expected, rtol=0, atol=0)


def test_an_export_never_replaces_other_files(unbroken, tmp_path, capsys):
    (tmp_path / "thesis.tex").write_text("")
    assert main(["export", str(unbroken), f"--out={tmp_path}"]) == 1
    assert "not a flowlm model" in capsys.readouterr().err
    assert (tmp_path / "thesis.tex").exists()


def test_a_moved_model_loads_without_deepspeed_or_a_compiler(unbroken, tmp_path):
    shutil.copytree(unbroken / "model", tmp_path / "model")
    script = "import sys; sys.modules['deepspeed'] = None; import flowlm\n"
    script += "print(ascii(flowlm.load('model').generate('2 + 2?')))"
    env = {**os.environ, "PATH": ""}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True, check=True
    )
    assert result.stdout.strip() == ascii(flowlm.load(unbroken).generate("2 + 2?"))


def test_a_model_loads_by_its_hub_id(unbroken, tmp_path):
    """From the Hub client's own cache, laid out as a download leaves it."""
    repository, commit = tmp_path / "models--someone--model", "0123456789" * 4
    shutil.copytree(unbroken / "model", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    env = {**os.environ, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    script = "import flowlm; print(ascii(flowlm.load('someone/model').generate('2 + 2?')))"
    result = subprocess.run(
        [sys.executable, "-c", script], env=env, stdout=subprocess.PIPE, text=True, check=True
    )
    assert result.stdout.strip() == ascii(flowlm.load(unbroken).generate("2 + 2?"))


def test_watching_ends_at_the_sample(unbroken, capsys):
    assert main(["sample", str(unbroken), "--prompt=2 + 2?", "--watch", "--seed=3", "nfe=5"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 5
    assert lines[-1].endswith(repr(flowlm.load(unbroken).generate("2 + 2?", seed=3, nfe=5).strip()))


def word_tokenizer(folder, size, eos_id):
    backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(size)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=f"w{eos_id}").save_pretrained(folder)
    return f"data.tokenizer={folder}"


@pytest.fixture
def as_golden(tmp_path):
    """Overrides that give the smoke recipe the golden run's encoder and vocabulary."""
    return [
        word_tokenizer(tmp_path / "tokenizer", golden.VOCABULARY.size, golden.VOCABULARY.eos_id),
        f"encoder={{model: {golden.FOLDER / 'encoder'}, layer: {golden.DATA['encoder_layer']}}}",
        f"data.canvas={golden.MODEL['max_length']}",
        f"cache.dir={tmp_path / 'cache'}",
    ]


def import_file(file, out, *words, recipe="smoke"):
    return main(["import", str(file), f"--recipe={recipe}", f"--out={out}", *words])


CHECKPOINT = golden.FOLDER / "checkpoint_3"


@pytest.mark.golden
@pytest.mark.parametrize("ema", [None, 0, *golden.SETTINGS["optimizer"]["ema_decays"]])
def test_the_authors_checkpoint_imports_whole(tmp_path, as_golden, ema):
    assert import_file(CHECKPOINT, tmp_path / "model", *as_golden, *[f"--ema={ema}"] * (ema is not None)) == 0
    prefix = "step3." if ema == 0 else f"ema_{ema or max(golden.SETTINGS['optimizer']['ema_decays'])}."
    recorded = {
        k.removeprefix(prefix): v for k, v in golden.tensors("optimizer").items() if k.startswith(prefix)
    }
    torch.testing.assert_close(
        read_method_weights(tmp_path / "model"), from_published(recorded), rtol=0, atol=0
    )


@pytest.mark.golden
def test_an_imported_model_encodes_prompts_as_the_authors_do(tmp_path, as_golden):
    assert import_file(CHECKPOINT, tmp_path / "model", *as_golden) == 0
    model, data = (
        flowlm.load(tmp_path / "model", device="cpu", precision="fp32"),
        golden.tensors("sampler_prefix"),
    )
    prompts = [ids[mask].tolist() for ids, mask in zip(data["input_ids"], data["prompt_mask"], strict=True)]
    latents, is_prompt = model.encode(["a"] * len(prompts), prompts).prompts
    golden.assert_relative(latents * is_prompt, data["prompt_latents"][:, : latents.shape[1]], 2e-5)
    assert set(model.generate("w5 w6", template=False).split()) <= {
        f"w{i}" for i in range(golden.VOCABULARY.size)
    }


def test_training_starts_from_an_imported_baseline_or_reg_model(tmp_path, as_golden):
    params = torch.load(CHECKPOINT, weights_only=True)["params"]
    torch.save(
        {"params": {k: v for k, v in params.items() if not k.startswith(("reg_", "repa_"))}},
        tmp_path / "baseline",
    )
    size = golden.shape_of(golden.MODEL).model_dump(
        exclude={"latent_width", "reg_width", "vocabulary", "head_tokens"}
    )
    (tmp_path / "rows.jsonl").write_text('{"question": "w5 w6", "answer": "w7"}\n')
    common = [
        *as_golden,
        f"model={json.dumps(size)}",
        f"data.train={tmp_path / 'rows.jsonl'}",
        "train.steps=1",
    ]
    with_teacher = [
        f"teacher.model={golden.FOLDER / 'teacher'}",
        f"repa.projector_width={golden.MODEL['repa_projector_dim']}",
    ]
    for file, options in [
        (CHECKPOINT, with_teacher),
        (tmp_path / "baseline", ["repa.enabled=false", "reg.enabled=false"]),
    ]:
        assert import_file(file, tmp_path / "model", *as_golden) == 0
        run = runs.train(
            tmp_path / f"from-{file.name}", tmp_path, *common, *options, f"init.model={tmp_path / 'model'}"
        )
        torch.testing.assert_close(
            runs.saved(run)["weights"], read_method_weights(tmp_path / "model"), rtol=0, atol=0
        )


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_files_that_do_not_fit_are_refused_with_the_cause(tmp_path, as_golden, capsys):
    params = torch.load(CHECKPOINT, weights_only=True)["params"]
    del params["blocks.1.norm2.weight"]
    torch.save({"params": params | {"proj_bias": torch.zeros(3)}}, tmp_path / "misfit")
    torch.save({"params": MakesAFolder(tmp_path / "ran")}, tmp_path / "code")
    (tmp_path / "pickle").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "ran")))
    for file, options, message in [
        (
            tmp_path / "misfit",
            as_golden,
            "blocks.1.mlp_norm.weight is missing; token_head.hidden.bias is [3]",
        ),
        (tmp_path / "code", as_golden, "not safe to open"),
        (tmp_path / "pickle", as_golden, "not a whole file written by torch.save"),
        (CHECKPOINT, [as_golden[-1]], "the recipe's encoder"),
    ]:
        assert import_file(file, tmp_path / "model", *options) == 1
        assert message in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
    assert not (tmp_path / "model").exists()


@pytest.mark.golden
def test_the_langflow_authors_folder_imports_and_continues_a_prompt(tmp_path):
    folder = golden.ROOT / "langflow"
    sizes = json.loads((folder / "settings.json").read_text())["model"]
    options = [
        word_tokenizer(tmp_path / "tokenizer", sizes["vocab_size"], 1),
        f"data.canvas={sizes['model_length']}",
    ]
    assert import_file(folder / "checkpoint", tmp_path / "model", *options, recipe="langflow-smoke") == 0
    model = flowlm.load(tmp_path / "model", device="cpu", precision="fp32")
    golden.assert_relative(
        model.sampler.tokens.table, load_file(folder / "forward.safetensors")["embedding_table"], 2e-5
    )
    batch = model.encode(["a"], [model.prompter.prompt_ids("w5 w6")])
    assert len(model.sample(batch, model.sampler_config({}), 0)[0].ids) == sizes["model_length"] - 3
