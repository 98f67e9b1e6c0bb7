"""The commands as a user types them."""

import json

import pytest
import torch
import transformers

import flowlm
import runs
from flowlm.models import frozen
from flowlm_launch.cli import main


@pytest.fixture
def command(tmp_path, cache, capsys):
    def call(name, recipe, *words):
        status = main([name, recipe, f"output={tmp_path / 'run'}", f"cache.dir={cache}", *map(str, words)])
        return status, *capsys.readouterr()

    return call


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.stesp=3"], "unknown key 'train.stesp'; did you mean 'steps'?"),
        (["eval.main.sampler.nfee=3"], "unknown key 'eval.main.sampler.nfee'; did you mean 'nfe'?"),
        (["train.steps=many"], "train.steps: should be a valid integer, not 'many'"),
        (["train.steps"], "write key=value"),
        (["model.heads=5"], "multiple of twice the 5 heads"),
        (["data.train={tmp}/absent.jsonl"], "absent.jsonl"),
        (["data.train={tmp}/empty.jsonl"], "empty.jsonl"),
        (["data.train={tmp}/rows.jsonl", "data.train.prompt=query", "data.train.response=answer"], "query"),
        (["encoder.layer=4"], "encoder.layer is 4"),
        (["reg.teacher_layer=5"], "reg.teacher_layer is 5"),
        (["repa.depth=3"], "repa.depth is 3"),
        (["teacher.model={tmp}/other"], "another vocabulary"),
        (["eval.main.ema=0.5"], "not in optimizer.ema"),
        (["eval.main.task=gsm8"], "did you mean 'gsm8k'?"),
        (["objective.label_drop_prob=0.1"], "encoder.live=true"),
        (["init.recipe=smoke", "model.width=64"], "smoke differs in model.width"),
        (["data.train=synthetic:markov", "data.packing.frame=false"], "takes no prompts"),
    ],
)
def test_bad_input_gets_one_line_before_any_model_loads(command, tmp_path, overrides, message, monkeypatch):
    (tmp_path / "empty.jsonl").write_text("")
    (tmp_path / "rows.jsonl").write_text('{"question": "a", "answer": "b"}\n')
    transformers.Qwen3Config(vocab_size=100).save_pretrained(tmp_path / "other")
    monkeypatch.delattr(frozen, "load_frozen")
    status, _, error = command("run", "smoke", *(override.format(tmp=tmp_path) for override in overrides))
    assert status == 1
    assert len(error.splitlines()) == 1
    assert message in error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("recipe", ["smoke", "langflow-smoke"])
def test_run_leaves_the_documented_files_and_does_nothing_again(command, tmp_path, recipe):
    assert command("run", recipe)[0] == 0
    kept = [
        "metrics.jsonl",
        "checkpoints/step-12/manifest.json",
        "model/model.safetensors",
        "eval/main/scores.json",
    ]
    others = [
        "config.yaml",
        "report.html",
        "model/tokenizer.json",
        "model/README.md",
        "eval/main/samples.jsonl",
    ]
    assert all((tmp_path / "run" / name).exists() for name in others)
    assert ("Loss against gamma" in (tmp_path / "run" / "report.html").read_text()) == (recipe != "smoke")
    times = [(tmp_path / "run" / name).stat().st_mtime_ns for name in kept]
    assert command("run", recipe)[0] == 0
    assert [(tmp_path / "run" / name).stat().st_mtime_ns for name in kept] == times


def test_the_stages_one_by_one_equal_run_on_two_ranks(command, tmp_path, unbroken):
    for stage in ("prepare", "cache", "verify", "train", "eval"):
        assert command(stage, "smoke")[0] == 0
    runs.assert_identical(tmp_path / "run", unbroken)
    assert (
        command("run", "smoke", "--ranks=2", f"output={tmp_path / 'two'}", f"cache.dir={tmp_path / 'cache'}")[
            0
        ]
        == 0
    )
    samples = [(tmp_path / run / "eval" / "main" / "samples.jsonl").read_text() for run in ("run", "two")]
    assert samples[0] == samples[1]


def test_one_run_trains_the_stage_that_it_starts_from(command, tmp_path):
    init = 'init={recipe: smoke, epoch: 0.75, ema: 0.9, overrides: ["train.keep_last=1"]}'
    assert command("run", "smoke", init, "train.steps=1")[0] == 0
    expected = runs.saved(tmp_path / "smoke", 7)["ema-0.9"]
    torch.testing.assert_close(runs.saved(tmp_path / "run")["weights"], expected, rtol=0, atol=0)
    status, _, said = command(
        "run", "smoke", init, 'init.overrides=["seed=7"]', f"output={tmp_path / 'other'}"
    )
    assert (status, "seed (42 -> 7)" in said) == (1, True)


def test_real_text_goes_through_every_stage_and_every_loss_falls(command, tmp_path, shared_data):
    gsm8k = shared_data / "gsm8k"
    data = [
        f"data.train={gsm8k / 'train.jsonl'}",
        "data.train.limit=300",
        "data.canvas=448",
        "data.max_dropped=0.8",
    ]
    task = [
        "eval.main.task=gsm8k",
        f"eval.main.data={gsm8k / 'test.jsonl'}",
        "eval.main.limit=4",
        "eval.main.analysis=null",
    ]
    assert command("run", "smoke", *data, *task, "train.steps=50", "train.save_every=50")[0] == 0
    log = runs.metrics(tmp_path / "run")
    for term in ("loss_flow", "loss_ce", "loss_repa", "loss_reg"):
        early, late = (sum(row[term] for row in rows) for rows in (log[:10], log[-10:]))
        assert late < early, term


def test_the_original_elf_trains_with_and_without_prompts(command, tmp_path, cache):
    transformers.T5EncoderModel(
        transformers.T5Config(vocab_size=258, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    ).save_pretrained(tmp_path / "t5")
    small = [f"encoder.model={tmp_path / 't5'}", "data.tokenizer=synthetic:qwen3-encoder", "sampler.nfe=3"]
    small += ["model={width: 16, depth: 1, heads: 2}", "train={steps: 3, global_batch: 5, compile: false}"]
    arithmetic = ["data.train={path: 'synthetic:arithmetic', limit: 20}", "data.max_prompt_tokens=100"]
    columns = "question_column: question, answer_column: answer"
    bleu = f"eval.main={{task: wmt14-de-en, data: 'synthetic:arithmetic', limit: 2, {columns}}}"
    status, _, said = command("run", "elf-wmt14", *small, *arithmetic, bleu, "objective.label_drop_prob=0.5")
    assert status == 0, said
    assert (
        json.loads((tmp_path / "run" / "eval" / "main" / "scores.json").read_text())["settings"]["nfe"] == 5
    )

    letters = ["data.train={path: 'synthetic:markov', limit: 40}", "data.validation=null", "data.canvas=24"]
    perplexity = (
        "eval.main={task: gen-ppl, data: 'synthetic:markov', scorer: 'synthetic:qwen3-teacher', limit: 2}"
    )
    assert command("run", "elf-owt-b", *small, *letters, perplexity, f"output={tmp_path / 'owt'}")[0] == 0
    first, second = flowlm.load(tmp_path / "owt").generate(["", ""])
    assert first != second
