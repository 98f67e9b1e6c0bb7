import json
import subprocess
import sys

import pytest

from flowlm.evaluation.tasks import TASKS
from flowlm_launch.cli import main


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "problems.csv").write_text("question,answer\nOne?,#### 1\nTwo?,#### 2\n")
    (tmp_path / "samples.jsonl").write_text('{"id": 0, "response": "1"}\n{"id": 1, "response": "#### 1/0"}\n')
    return ["samples.jsonl", "--out", "out", "--data", "problems.csv"]


def run_and_list_imports(*arguments):
    command = [sys.executable, "-X", "importtime", "-c", "from flowlm_launch.cli import main; exit(main())"]
    result = subprocess.run([*command, *arguments], capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "flowlm.errors" in modules
    return result.stdout, modules


def test_help_does_not_import_torch():
    output, modules = run_and_list_imports("--help")
    assert "score" in output
    assert "torch" not in modules


def test_scoring_gsm8k_does_not_import_torch(files, tmp_path):
    output, modules = run_and_list_imports("score", "gsm8k", *files)
    assert output == "gsm8k: pass@1 50.00% (permissive), strict 0.00%; 2 problems x 1 seed\n"
    assert json.loads((tmp_path / "out/scores.json").read_text())["pass@1"] == 0.5
    assert not modules & {"torch", "sympy", "datasets"}


def test_help_lists_every_task(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    with pytest.raises(SystemExit):
        main(["score", "--help"])
    assert set(TASKS) <= set(capsys.readouterr().out.replace(",", " ").replace(";", " ").split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--limit", "0"], "--limit: Input should be greater than 0"),
        (["--memory-gib", "nan"], "--memory-gib: "),
        (["--sandbox", ""], "--sandbox: "),
        (["--limit", "1"], "unknown id '1'"),
        (["--answer-column", "gold"], "no column 'gold'"),
        (["--out", "problems.csv"], "cannot make the folder problems.csv"),
    ],
)
def test_bad_options_get_one_line(files, capsys, options, message):
    assert main(["score", "gsm8k", *files, *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.usefixtures("bubblewrap", "code_extra")
def test_code_is_scored_with_and_without_the_alias(files, tmp_path, capsys):
    problem = {
        "task_id": 11,
        "text": "Double.",
        "code": "def f(x): return 2 * x",
        "test_list": ["assert f(2) == 4"],
    }
    (tmp_path / "mbpp.jsonl").write_text(json.dumps(problem))
    (tmp_path / "samples.jsonl").write_text(json.dumps({"id": 11, "response": "def g(x):\n    return x + x"}))
    assert main(["score", "mbpp-500", *files, "--data", "mbpp.jsonl", "--rule", "no-alias"]) == 0
    assert "pass@1 0.00% (no-alias), alias 100.00%" in capsys.readouterr().out
    scores = json.loads((tmp_path / "out/scores.json").read_text())
    assert scores["majority_vote"] is None
    assert scores["scoring"]["sandbox"] == {"seconds": 20, "memory_gib": 6}
