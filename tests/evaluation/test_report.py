import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest

from flowlm.errors import FlowlmError
from flowlm.evaluation.analysis.summary import summarize_trajectory, write_analysis
from flowlm.evaluation.report.page import collect_panels
from flowlm.evaluation.report.published import read_departures, write_departures
from flowlm.evaluation.report.runs import open_runs
from flowlm.evaluation.scoring import score_file
from flowlm.evaluation.tasks import TaskConfig, load_task
from flowlm.storage import write_manifest, write_text
from flowlm_launch.cli import main
from flowlm_launch.experiment import Experiment
from flowlm_launch.paper_departures import record_departures
from flowlm_launch.published_figures import published_figures
from flowlm_launch.recipe import load_recipe
from flowlm_launch.recipe_files import read_config, shipped

MARKUP = "</script></pre><img src=x onerror=document.title='ran'>&amp; {{ 1 + 1 }}"
EARLY_STOP = {"nfe": 64, "guidance": 3.0, "early_stop": True, "grid": "logit_normal", "renoise": False}


def write_rows(path, rows):
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def task(tmp_path):
    write_rows(tmp_path / "problems.jsonl", [{"question": f"q{n}", "answer": "1"} for n in range(4)])
    return load_task(TaskConfig(task="gsm8k", data=str(tmp_path / "problems.jsonl")))


@pytest.fixture
def score(task):
    def write(folder, right, text="", step=100, hours=2.0, ema=0.99, **sampler):
        """Seed 0 solves the first `right` of four problems, and seed 1 none."""
        rows = [
            {"id": str(n), "seed": seed, "question": f"q{n} {text}", "response": f"{text} #### {answer}"}
            for n in range(4)
            for seed, answer in ((0, int(n < right)), (1, 0))
        ]
        write_rows(folder / "samples.jsonl", rows)
        sampler = EARLY_STOP | sampler
        settings = {
            "step": step,
            "device_hours": hours,
            "ema": ema,
            "nfe": sampler["nfe"],
            "sampler": sampler,
        }
        score_file(task, folder / "samples.jsonl", folder, settings)

    return write


def panels_of(*paths):
    sections = collect_panels(open_runs(paths, published_figures()))
    return {panel.title: panel for panels in sections.values() for panel in panels}


def lines_of(chart):
    return {stroke.label: (stroke.line.x, stroke.line.y) for stroke in chart.strokes()}


def test_an_unfinished_run_shows_only_what_it_has_logged(tmp_path):
    rows = [
        {"step": 1, "loss": 4.0, "loss_new": 2.0, "grad_norm": 1.0, "mfu": None},
        {"step": 2, "loss": None, "loss_new": 1.5, "grad_norm": None, "mfu": None},
        {"step": 3, "loss": 3.0, "loss_new": 1.0, "validation_loss": 3.5, "validation_loss_bound": 9.0},
    ]
    write_text(
        tmp_path / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows) + '{"step": 4, "lo'
    )
    panels = panels_of(tmp_path)
    assert list(panels) == ["Runs", "Loss", "loss_new", "loss_bound", "Gradient norm"]
    assert lines_of(panels["Loss"]) == {"training": ([1, 3], [4, 3]), "validation": ([3], [3.5])}
    assert panels["Runs"].rows[0]["State"] == "unfinished"


def test_a_long_log_is_averaged_to_a_few_hundred_points(tmp_path):
    write_rows(tmp_path / "metrics.jsonl", ({"step": n, "loss": 2 * n + (-1) ** n} for n in range(1, 60001)))
    ((steps, losses),) = lines_of(panels_of(tmp_path)["Loss"]).values()
    assert steps == [100.5 + 200 * n for n in range(300)]
    assert losses == [2 * step for step in steps]


def test_a_sweep_becomes_a_line_for_each_sampler_without_stale_variants(tmp_path, score):
    folder = tmp_path / "run/eval/main"
    score(folder, 4)
    score(folder / "nfe=16", 2, nfe=16)
    score(folder / "nfe=4", 1, nfe=4)
    score(folder / "nfe=8", 4, nfe=8, step=50)
    score(folder / "early_stop=false", 3, early_stop=False)
    score(folder / "ema=0", 1, ema=0.0)
    panels = panels_of(tmp_path / "run")
    assert lines_of(panels["Accuracy against NFE: gsm8k"]) == {
        "early-stop": ([4, 16, 64], [0.125, 0.25, 0.5]),
        "full-span": ([64], [0.375]),
        "early-stop, ema=0.0": ([64], [0.125]),
    }
    assert lines_of(panels["pass@k: gsm8k"]) == {"run": ([1, 2], [0.5, 1])}
    assert panels["Runs"].rows[0]["State"] == "evaluation only"


def test_cost_comes_from_the_log_and_from_evaluated_checkpoints(tmp_path, score):
    write_text(tmp_path / "config.yaml", "eval: {main: {task: gsm8k}}")
    rows = [{"step": 1, "device_hours": 0.1}, {"step": 2, "device_hours": 0.2, "eval_pass@1": 0.05}]
    write_rows(tmp_path / "metrics.jsonl", rows)
    score(tmp_path / "eval/main", 4)
    score(tmp_path / "eval-step-9/main", 1, step=9, hours=0.5)
    score(tmp_path / "eval-step-50/main", 2, step=50, hours=1.0)
    assert lines_of(panels_of(tmp_path)["Accuracy against cost: gsm8k"]) == {
        "during training": ([0.2], [0.05]),
        "checkpoints": ([0.5, 1, 2], [0.125, 0.25, 0.5]),
    }


def test_scores_without_accuracy_leave_the_accuracy_panels_out(tmp_path):
    scores = {"perplexity": 30.0, "settings": {"nfe": 128}}
    write_manifest(tmp_path / "eval/main/scores.json", "flowlm-scores", 1, scores)
    assert list(panels_of(tmp_path)) == ["Runs"]


def test_runs_with_one_name_are_told_apart_and_samples_stand_side_by_side(tmp_path, score):
    score(tmp_path / "a/run/eval/main", 1)
    score(tmp_path / "b/run/eval/main", 0)
    question, responses = panels_of(tmp_path / "a/run", tmp_path / "b/run")["gsm8k"].questions[0]
    assert question == "q0"
    assert [(r.run.name, r.text, r.is_correct) for r in responses] == [
        ("a/run", "#### 1", True),
        ("b/run", "#### 0", False),
    ]


def write_trajectory(folder, task, step):
    record = {
        "id": "0",
        "response": ["0", "1"],
        "same_tokens": [False, True],
        "settles": [1],
        "reg_error": [],
    }
    record |= {"t": [0.08, 1], "text_error": [0.3, 0], "margin": [1, 2]}
    settings = {"step": step, "sampler": EARLY_STOP}
    write_analysis(
        folder, {"settings": settings, "trajectory": summarize_trajectory(task, [record], [64, 512])}
    )


def test_analyses_show_only_while_they_belong_to_the_scored_weights(tmp_path, task, score):
    score(tmp_path / "eval/main", 4)
    write_trajectory(tmp_path / "eval/main", task, step=100)
    panels = panels_of(tmp_path)
    assert lines_of(panels["Endpoint error"]) == {"text": ([64, 512], [0.3, 0])}
    (row,) = panels["The exit against its endpoint"].rows
    assert (row["NFE"], row["Incorrect → correct"], row["Net change, points"]) == (
        "64 of 512",
        "1",
        "+100.00",
    )
    assert "Recovery of a gold response" not in panels
    write_trajectory(tmp_path / "eval/main", task, step=50)
    assert "Endpoint error" not in panels_of(tmp_path)


def test_published_figures_meet_only_scores_of_the_same_sampler(tmp_path, task, score):
    folder = tmp_path / "run/eval/main"
    write_text(tmp_path / "run/config.yaml", "paper: gsm8k-b-reg")
    score(folder, 4)
    score(folder / "early_stop=false,nfe=4", 1, early_stop=False, nfe=4)
    score(folder / "nfe=8,guidance=1", 4, nfe=8, guidance=1.0)
    write_trajectory(folder, task, step=100)
    write_departures(folder, "gsm8k-b-reg", {})
    table = panels_of(tmp_path / "run")["run beside ELF-REG-B"]
    assert [(r["Published"], r["Ours"], r["Difference"]) for r in table.rows[:10] if r["Difference"]] == [
        ("38.11%", "50.00% ± 70.71", "+11.89"),
        ("7.25%", "12.50% ± 17.68", "+5.25"),
    ]
    assert (table.rows[11]["Published"], table.rows[11]["Ours"]) == ("87.11%", "0.00%")
    assert table.warnings == []
    write_departures(folder, "gsm8k-b-reg", {"train.steps": (None, 100)})
    (warning,) = panels_of(tmp_path / "run")["run beside ELF-REG-B"].warnings
    assert warning.startswith("Not like for like") and "train.steps: null → 100" in warning


def test_every_published_entry_is_claimed_by_its_own_recipe_alone():
    recipes = {path.stem: read_config(path, "recipes") for path in shipped("configs").glob("recipes/*.yaml")}
    claims = {name: recipe["paper"] for name, recipe in recipes.items() if recipe.get("paper")}
    assert claims == {name: name for name in published_figures()}
    for name, paper in published_figures().items():
        assert {score.task for score in paper.scores} <= {e["task"] for e in recipes[name]["eval"].values()}


def test_departures_name_overrides_that_change_the_result_and_no_others(tmp_path):
    def changes(in_training, in_evaluation):
        write_text(tmp_path / "config.yaml", load_recipe("gsm8k-b-reg", in_training).to_yaml())
        experiment = Experiment(load_recipe("gsm8k-b-reg", [f"output={tmp_path}", *in_evaluation]))
        record_departures(experiment, SimpleNamespace(name="main", out=tmp_path))
        return read_departures(tmp_path)["changes"]

    assert (
        changes(["train.micro_batch=4", "cache.dir=other"], ["eval.main.batch=8", "eval.main.sweep=[]"]) == {}
    )
    assert changes(["train.steps=9", "objective.path.noise_scale=1"], ["eval.main.limit=5"]) == {
        "train.steps": [None, 9],
        "objective.path.noise_scale": [2, 1],
        "eval.main.limit": [None, 5],
    }
    with pytest.raises(FlowlmError, match="paper: no published figures for 'gsm8k-reg'; did you mean"):
        load_recipe("smoke", ["paper=gsm8k-reg"])


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def marked_up_runs(tmp_path, score):
    runs = [tmp_path / "<b>'\"bold", tmp_path / "plain"]
    for run in runs:
        write_rows(run / "metrics.jsonl", [{"step": n, "loss": 1 / n, f"loss_{MARKUP}": 1.0} for n in (1, 2)])
        score(run / "eval/main", 2, text=MARKUP + "\ud83d")
    return runs


def test_the_command_writes_one_closed_page_without_torch_and_text_stays_text(tmp_path, marked_up_runs):
    script = "import sys; from flowlm_launch.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", script, "report", *marked_up_runs]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "Report: report.html\n"
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert f"{MARKUP}? #### 1" in page.texts and "<b>'\"bold" in page.texts
    assert not [tag for tag, given in page.tags if "src" in given or given.get("href", "#")[0] != "#"]
    figure = next(json.loads(given["data-figure"]) for _, given in page.tags if "data-figure" in given)
    assert figure["data"][0]["name"] == "&lt;b&gt;'\"bold, early-stop"


def test_a_browser_draws_every_chart(tmp_path, marked_up_runs):
    if not (browser := shutil.which("chromium")):
        (pytest.fail if os.environ.get("FLOWLM_REQUIRE_ALL") else pytest.skip)("needs chromium")
    out = tmp_path / "page.html"
    assert main(["report", *map(str, marked_up_runs), "--out", str(out)]) == 0
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", out.as_uri()]
    html = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    tags = Page(html).tags
    traces = sum(len(json.loads(given["data-figure"])["data"]) for _, given in tags if "data-figure" in given)
    assert sum(given.get("class", "").startswith("trace scatter") for _, given in tags) == traces == 10
    assert re.search("<title>(.*)</title>", html)[1].endswith("flowlm report")
    assert "img" not in {tag for tag, _ in tags}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "no such folder: missing"),
        (["."], "is not a run's output"),
        (["run"], "metrics.jsonl line 2 is not a JSON object"),
        (["run", "--out", "run/metrics.jsonl"], "must end in .html"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    write_text(tmp_path / "run/metrics.jsonl", '{"step": 1}\n[1]\n')
    monkeypatch.chdir(tmp_path)
    assert main(["report", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
