import json
from itertools import pairwise

import numpy as np
import pytest
import torch

from flowlm.errors import FlowlmError
from flowlm.evaluation.analysis import runner
from flowlm.evaluation.analysis.recovery import Recovery
from flowlm.evaluation.analysis.settings import AnalysisConfig
from flowlm.evaluation.analysis.summary import read_analysis, summarize_recovery, summarize_trajectory
from flowlm.evaluation.analysis.trajectory import euler_sampler, exit_states, follow, settling_exits
from flowlm.evaluation.tasks import TaskConfig, load_task
from flowlm.methods.elf_generator import ElfGenerator
from flowlm.methods.elf_sampling import SamplerConfig
from flowlm.model_folder import export, open_generator, write_assets
from flowlm_launch.cli import main
from flowlm_launch.experiment import Experiment
from flowlm_launch.recipe import load_recipe

SAMPLER = SamplerConfig(nfe=4, rho=3.0)
EXITS = [2, 4, 7, 12]
QUESTIONS = {"a": "What is 1 + 1?", "b": "And what, then, is 12 * 12?", "c": "7?"}


@pytest.fixture(scope="module")
def model(tmp_path_factory, cache):
    """Random weights, so that the text changes along a trajectory."""
    folder = tmp_path_factory.mktemp("analysed")
    experiment = Experiment(load_recipe("smoke", [f"cache.dir={cache}", "model.restrict_vocabulary=true"]))
    torch.manual_seed(0)
    method = experiment.method(1)
    torch.nn.init.normal_(method.network.clean_head.linear.weight, std=0.3)
    tokenizer = experiment.tokens.tokenizer_folder
    write_assets(folder / "assets", experiment.spec, tokenizer, experiment.builder.bundled)
    export(folder / "model", folder / "assets", method.state_dict(), {"step": 1})
    return folder / "model"


@pytest.fixture(scope="module")
def generator(model):
    return open_generator(model, device="cpu", precision="fp32")


def encode(generator, names=tuple(QUESTIONS)):
    return generator.encode(names, [generator.prompter.prompt_ids(QUESTIONS[name]) for name in names])


@pytest.mark.parametrize(
    "sampler",
    [
        SAMPLER,
        SamplerConfig(nfe=4, rho=2.5, grid="uniform", reg=False),
        SamplerConfig(nfe=5, early_stop=False),
    ],
)
def test_the_exit_at_the_samplers_nfe_is_the_samplers_output(generator, sampler):
    batch, exits = encode(generator), AnalysisConfig().exits_for(sampler, "")
    *_, last = generator.walk(batch, sampler, 7)
    at = exits.index(sampler.nfe)
    state = exit_states(generator, batch, sampler, 7, exits)[1][at]
    assert torch.equal(state, generator.sampler.endpoint(last, sampler))
    records = follow(generator, batch, sampler, 7, exits)
    assert [r["response"][at] for r in records] == [made.text for made in generator.sample(batch, sampler, 7)]


@torch.no_grad()
def plain_trajectory(generator, name, seed):
    """One problem, decoded after every call, with whole logits."""
    sampler, batch = generator.sampler, encode(generator, [name])
    prompt, head = batch.prompts.latents.flatten(), sampler.network.token_head
    text_size, start = generator.spec.canvas * generator.spec.shape.latent_width, batch.lengths[0]
    z = 2 * sampler.noise(generator.noise_source(batch, seed), "noise-0", SAMPLER)
    x = torch.zeros_like(z)
    z[0, : len(prompt)] = x[0, : len(prompt)] = prompt
    states = {}
    for nfe, (t, next_t) in enumerate(pairwise([*SAMPLER.master_times(sampler.path, seed), 1.0]), start=2):
        x = sampler.denoise(z, x, t, SAMPLER.guidance)
        x[0, : len(prompt)] = prompt
        z = z + (next_t - t) * (x - z) / max(1 - t, 0.05)
        states[nfe] = x
    states[nfe] = z
    rows = []
    for nfe in EXITS:
        logits = head.out(head.features(sampler.decoder_states(states[nfe], SAMPLER.guidance)))[0, start:]
        tokens = head.token_of_class[logits.argmax(1)].tolist()
        eos = generator.spec.text.eos_id
        length = tokens.index(eos) + 1 if eos in tokens else len(tokens)
        ranked, error = logits.sort(descending=True).values[:length], (states[nfe] - z)[0]
        rows.append(
            {
                "canvas": tokens,
                "tokens": tokens[:length],
                "margin": float((ranked[:, 0] - ranked[:, 1]).min()),
                "text_error": float(error[len(prompt) : text_size].square().mean().sqrt()),
                "reg_error": float(error[text_size:].square().mean().sqrt()),
            }
        )
    return rows


def test_a_batch_matches_a_plain_loop_over_single_problems(generator):
    records = follow(generator, encode(generator), SAMPLER, 3, EXITS)
    for name, record in zip(QUESTIONS, records, strict=True):
        rows = plain_trajectory(generator, name, 3)
        end = rows[-1]["tokens"]
        for key in ("margin", "text_error", "reg_error"):
            assert record[key] == pytest.approx([row[key] for row in rows], abs=1e-4)
        assert record["response"] == [generator.prompter.response(row["tokens"]).text for row in rows]
        assert record["same_tokens"] == [row["tokens"] == end for row in rows]
        assert record["settles"] == [
            min(e for e in range(len(rows)) if all(row["canvas"][at] == token for row in rows[e:]))
            for at, token in enumerate(end)
        ]
    assert len({exit for record in records for exit in record["settles"]}) > 2


def test_endpoint_error_of_a_linear_field_has_its_closed_form(generator, monkeypatch):
    # With xhat = z / 2 on the grid j / 11: z_{j+1} = z_j (1 - 1 / (2 (11 - j))).
    monkeypatch.setattr(generator.sampler, "denoise", lambda state, *_: state / 2)
    batch, sampler = encode(generator, ["b"]), SAMPLER.model_copy(update={"grid": "uniform"})
    scale = np.cumprod([1, *(1 - 0.5 / (11 - j) for j in range(11))])
    noise = generator.sampler.split(
        2 * generator.sampler.noise(generator.noise_source(batch, 0), "noise-0", sampler)
    )
    gaps = np.array([*(abs(scale[nfe - 2] / 2 - scale[-1]) for nfe in EXITS[:-1]), 0])
    (record,) = follow(generator, batch, sampler, 0, EXITS)
    assert record["t"] == pytest.approx([0, 2 / 11, 5 / 11, 1])
    for key, start in (("text_error", noise.text[0, batch.lengths[0] :]), ("reg_error", noise.reg)):
        assert record[key] == pytest.approx(gaps * float(start.square().mean().sqrt()), abs=1e-5)


def test_a_token_that_leaves_and_returns_settles_on_its_return():
    assert settling_exits(np.array([[1, 5, 1], [1, 6, 2], [1, 5, 3], [1, 5, 4]])).tolist() == [0, 2, 3]


def test_recovery_corrupts_the_gold_latents_and_counts_the_tokens_that_return(generator, monkeypatch):
    batch, sampler, eos = encode(generator), generator.sampler, generator.spec.text.eos_id
    prompts = [generator.prompter.prompt_ids(question) for question in QUESTIONS.values()]
    rows = [[*prompt, *generator.prompter.token_ids("123"), eos] for prompt in prompts]
    decoded = torch.tensor([row + [eos] * (generator.spec.canvas - len(row)) for row in rows])
    decoded[1, len(prompts[1])] = generator.prompter.token_ids("9")[0]
    decoded[2, len(rows[2]) - 1] = generator.prompter.token_ids("4")[0]
    calls = []
    monkeypatch.setattr(sampler, "denoise", lambda *given: calls.append(given) or given[0].clone())
    monkeypatch.setattr(sampler, "decode", lambda *_: (decoded, None))

    records = Recovery(generator, batch, rows).attempt([0.25, 1.0], 3.0, 0)

    assert [(r["response"][0], r["tokens_right"][0]) for r in records] == [
        ("123", 1),
        ("923", 0.75),
        ("1234", 0.75),
    ]
    assert [call[2:] for call in calls] == [(0.25, 3.0), (1.0, 3.0)]
    noisy, estimate, untouched = (sampler.split(s).text for s in (*calls[0][:2], calls[1][0]))
    for index, (row, start) in enumerate(zip(rows, batch.lengths, strict=True)):
        clean = generator.latents([row], [start], generator.spec.canvas)[0]
        torch.testing.assert_close(untouched[index], clean, atol=1e-4, rtol=0)
        torch.testing.assert_close(noisy[index, :start], clean[:start], atol=1e-4, rtol=0)
        assert not estimate[index, start:].any()
        residual = (noisy[index] - 0.25 * clean)[start:]
        assert float(residual.std()) == pytest.approx(0.75 * 2, rel=0.06)
        assert abs(float((residual * clean[start:]).mean())) < 0.12


@pytest.fixture
def task(tmp_path):
    rows = [{"question": "q", "answer": "1 + 1 = <<1+1=2>>2\n#### 2"}, {"question": "r", "answer": "5"}]
    (tmp_path / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return load_task(TaskConfig(task="numeric", data=str(tmp_path / "test.jsonl")))


def test_the_gold_response_is_the_worked_answer_without_calculator_notes(task):
    assert [problem.worked_answer for problem in task.problems] == ["1 + 1 = 2\n#### 2", "5"]


def test_summaries_match_counts_made_on_paper(task):
    def record(name, responses, margin, settles):
        same = [text == responses[-1] for text in responses]
        figures = {"t": [0, 0.1, 1], "text_error": [margin, 1, 0], "reg_error": [], "margin": [margin] * 3}
        return {"id": name, "response": responses, "same_tokens": same, "settles": settles, **figures}

    records = [
        record("0", ["3", "so 2", "2"], 1, [0, 2]),
        record("0", ["2", "2", "4"], 2, [1, 2]),
        record("1", ["", "6", "5"], 3, [0]),
        record("1", ["5", "5", "5"], 10, [0, 0]),
    ]
    summary = summarize_trajectory(task, records, [2, 4, 8])
    assert summary["accuracy"] == [0.5, 0.75, 0.75]
    assert summary["answer_agreement"] == [0.25, 0.5, 1]
    assert summary["response_agreement"] == [0.25, 0.25, 1]
    assert (summary["incorrect_to_correct"], summary["correct_to_incorrect"]) == ([2, 1, 0], [1, 1, 0])
    assert (summary["text_error"], summary["reg_error"]) == ([4, 1, 0], None)
    assert summary["margin_median"] == [2.5] * 3
    assert summary["settling"]["position"] == [0.25, 0.55, 0.75]
    assert summary["settling"]["mean_nfe"] == pytest.approx([8 / 3, 2, 6])
    assert summary["settling"]["settled_by_exit"][2] == pytest.approx([1 / 3, 1 / 3, 1])

    attempts = [
        {"id": "0", "response": ["7", "2"], "tokens_right": [0, 0.5]},
        {"id": "1", "response": ["5", "5"], "tokens_right": [0.5, 1]},
    ]
    recovery = summarize_recovery(task, attempts, [0.1, 0.5])
    assert recovery["accuracy"] == [0.5, 1]
    assert (recovery["token_accuracy"], recovery["whole_response"]) == ([0.25, 0.75], [0, 0.5])


def test_the_paper_recipe_follows_512_nfe_with_four_seeds():
    recipe = load_recipe("gsm8k-b-reg")
    analysis = recipe.eval["main"].analysis
    assert (analysis.seeds, analysis.limit) == ([42, 43, 44, 45], None)
    assert analysis.exits_for(recipe.sampler, "") == [
        2,
        3,
        4,
        6,
        8,
        12,
        16,
        24,
        32,
        48,
        64,
        96,
        128,
        192,
        256,
        384,
        512,
    ]


def test_a_renoising_evaluation_is_analysed_with_euler_steps():
    assert euler_sampler(SamplerConfig(renoise=True, grid="power")) == SamplerConfig()


@pytest.mark.parametrize(
    ("analysis", "message"),
    [
        ("{exits: [4, 33]}", "analysis.exits: 33 is past the trajectory's end, at 32 NFE"),
        ("{exits: [1]}", "analysis.exits.0: should be greater than or equal to 2"),
        ("{seeds: [1, 1]}", "analysis.seeds: lists a value twice"),
        ("{recovery: [1.5]}", "analysis.recovery.0: should be less than or equal to 1"),
        ("{trajectory: false, recovery: []}", "turns both analyses off"),
        ("{limits: 3}", "did you mean 'limit'"),
    ],
)
def test_bad_settings_are_refused_with_the_recipe(analysis, message):
    with pytest.raises(FlowlmError, match=message):
        load_recipe("smoke", ["sampler.nfe=4", f"eval.main.analysis={analysis}"])


@pytest.fixture
def evaluate(model, cache):
    def run(output, *options):
        settings = ["eval.main.limit=6", "eval.main.batch=2", "sampler.nfe=4", "sampler.rho=2"]
        analysis = "eval.main.analysis={limit: 4, seeds: [42, 43], exits: [2], recovery: [0.1, 0.9]}"
        places = [f"output={output}", f"cache.dir={cache}"]
        return main(
            ["eval", "smoke", *places, *settings, analysis, *options, "--model", str(model), "--ranks=1"]
        )

    return run


@pytest.fixture
def followed(monkeypatch):
    """The problems and the seed of each trajectory batch."""
    calls = []

    def spy(generator, batch, config, seed, exits):
        calls.append((list(batch.problem_ids), seed))
        return follow(generator, batch, config, seed, exits)

    monkeypatch.setattr(runner, "follow", spy)
    return calls


def assert_same_figures(first, second):
    ours, theirs = (read_analysis(output / "eval/main") for output in (first, second))
    for part in ("trajectory", "recovery"):
        assert ours[part].pop("settling", None) == theirs[part].pop("settling", None)
        assert ours[part] == {key: pytest.approx(value, abs=1e-4) for key, value in theirs[part].items()}


def test_eval_resumes_after_a_kill_and_skips_finished_work(evaluate, followed, tmp_path, monkeypatch):
    assert evaluate(tmp_path / "whole") == 0
    assert followed == [(ids, seed) for ids in (["0", "2"], ["1", "3"]) for seed in (42, 43)]
    analysis = read_analysis(tmp_path / "whole/eval/main")
    assert (analysis["trajectory"]["nfe"], analysis["trajectory"]["samples"]) == ([2, 4, 8], 8)
    assert (analysis["recovery"]["t"], analysis["recovery"]["samples"]) == ([0.1, 0.9], 8)

    def interrupt(*_):
        raise KeyboardInterrupt

    followed.clear()
    with monkeypatch.context() as patch:
        patch.setattr(Recovery, "attempt", interrupt)
        assert evaluate(tmp_path / "killed") == 130
    assert not (tmp_path / "killed/eval/main/analysis.json").exists()
    assert evaluate(tmp_path / "killed") == evaluate(tmp_path / "killed") == 0
    assert len(followed) == 4
    assert_same_figures(tmp_path / "whole", tmp_path / "killed")

    assert evaluate(tmp_path / "killed", "sampler.guidance=1") == 0
    assert len(followed) == 8
    assert read_analysis(tmp_path / "killed/eval/main")["settings"]["sampler"]["guidance"] == 1


def test_job_arrays_and_the_memory_bound_leave_the_figures_alone(evaluate, followed, tmp_path, monkeypatch):
    assert evaluate(tmp_path / "whole") == 0
    followed.clear()
    monkeypatch.setattr(
        runner, "EXIT_STATES_BYTES", 2 * 3 * 4 * (112 * 32 + 48) - 1
    )  # just short of two rows
    for task in (1, 0):
        assert evaluate(tmp_path / "shared", f"--task={task}", "--tasks=2") == 0
    assert evaluate(tmp_path / "shared") == 0
    assert followed == [([name], seed) for name in "1302" for seed in (42, 43)]
    assert_same_figures(tmp_path / "whole", tmp_path / "shared")


def test_each_prompt_is_encoded_once_for_all_seeds_and_both_analyses(evaluate, tmp_path, monkeypatch):
    assert evaluate(tmp_path, "eval.main.analysis=null") == 0
    encoded, original = [], ElfGenerator.encode
    monkeypatch.setattr(ElfGenerator, "encode", lambda g, ids, p: encoded.extend(ids) or original(g, ids, p))
    assert evaluate(tmp_path) == 0
    assert sorted(encoded) == ["0", "1", "2", "3"]


def test_gold_responses_that_overflow_the_canvas_are_counted_not_cut(evaluate, tmp_path, capsys):
    rows = [{"question": "q", "answer": "so " * 60 + "#### 2"}, {"question": "r", "answer": "5"}]
    (tmp_path / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = f"eval.main.data={tmp_path / 'test.jsonl'}"
    assert evaluate(tmp_path / "none", data, "eval.main.limit=1") == 1
    assert "no gold response fits the canvas of 112" in capsys.readouterr().err
    assert not (tmp_path / "none/eval").exists()
    assert evaluate(tmp_path / "one", data) == 0
    recovery = read_analysis(tmp_path / "one/eval/main")["recovery"]
    assert (recovery["samples"], recovery["problems_too_long"]) == (2, 1)


def test_a_task_without_right_answers_is_refused_before_generating(evaluate, tmp_path, capsys):
    columns = ["eval.main.question_column=question", "eval.main.answer_column=answer"]
    assert evaluate(tmp_path, "eval.main.task=xsum", *columns) == 1
    assert "analysis needs right and wrong answers, and xsum has none" in capsys.readouterr().err
    assert not (tmp_path / "eval").exists()
