import itertools
import json
import random
from statistics import fmean

import pytest

from flowlm.errors import FlowlmError
from flowlm.evaluation.metrics import majority_vote, pass_at_k
from flowlm.evaluation.scoring import Sample, read_scores, score, score_file, summary_line
from flowlm.evaluation.tasks import TaskConfig, load_task

RESPONSES = {"a": ["#### 1", "1", "#### 5"], "b": ["#### 2", "#### 7", "#### 7"]}
SAMPLES = [Sample(name, text, seed) for name, row in RESPONSES.items() for seed, text in enumerate(row, 42)]


@pytest.fixture
def task(tmp_path):
    (tmp_path / "problems.csv").write_text("id,question,answer\na,One?,1\nb,Two?,2\n")
    return load_task(TaskConfig(task="numeric", data=str(tmp_path / "problems.csv")))


def score_text(task, tmp_path, text):
    (tmp_path / "samples.jsonl").write_bytes(text.encode())
    return score_file(task, tmp_path / "samples.jsonl", tmp_path / "out", {"nfe": 8})


def lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def test_pass_at_k_is_the_mean_over_all_subsets():
    rng = random.Random(0)
    correct = [[rng.random() < chance for _ in range(7)] for chance in (0, 0.2, 0.4, 0.6, 1)]
    for k in range(1, 8):
        expected = fmean(any(subset) for row in correct for subset in itertools.combinations(row, k))
        assert pass_at_k(correct, k) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["1", "2", "1"], 1),
        (["2", "1", "2"], 0),
        ([None, None, "1"], 1),
        ([None, None], 0),
        (["1", "2"], 0.5),
        (["2", "3", "1", "4", "3", "2", "1"], 1 / 3),
    ],
)
def test_majority_vote(answers, expected):
    assert majority_vote([answers], [[answer == "1" for answer in answers]]) == pytest.approx(expected)


def test_scores_of_a_worked_example_in_any_order(task):
    scores = score(task, SAMPLES)
    assert scores["pass@1_by_seed"] == [1, 0.5, 0]
    assert (scores["pass@1"], scores["pass@1_sd"], scores["pass@3"]) == (0.5, 0.5, 1)
    assert scores["pass@2"] == pytest.approx(5 / 6)
    assert scores["majority_vote"] == 0.5
    assert scores["rules"]["strict"]["pass@1"] == pytest.approx(1 / 3)
    assert score(task, SAMPLES[::-1]) == scores
    assert summary_line(scores) == (
        "numeric: pass@1 50.00% +- 50.00 (permissive), strict 33.33%, pass@3 100.00%, "
        "majority vote 50.00%; 2 problems x 3 seeds"
    )


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (SAMPLES[:-1], "1 of 6 samples are missing.*id 'b', seed 44"),
        (SAMPLES[:3], "3 of 6 samples are missing"),
        ([*SAMPLES, SAMPLES[0]], "id 'a' has two samples for seed 42"),
        ([*SAMPLES, Sample("0", "1", 42)], "two samples for seed 42"),
        ([*SAMPLES, Sample("c", "1", 42)], "unknown id 'c'"),
        ([], "no samples"),
    ],
)
def test_samples_must_cover_every_problem_and_seed_once(task, samples, message):
    with pytest.raises(FlowlmError, match=message):
        score(task, samples)


def test_row_numbers_do_not_stand_for_ids_that_are_numbers(tmp_path):
    (tmp_path / "problems.csv").write_text("id,question,answer\n1,One?,1\n2,Two?,2\n")
    task = load_task(TaskConfig(task="numeric", data=str(tmp_path / "problems.csv")))
    with pytest.raises(FlowlmError, match="unknown id '0'"):
        score(task, [Sample("0", "1", 0), Sample("1", "2", 0)])


def test_files_hold_the_scores_settings_and_verdicts(task, tmp_path):
    scores = score_text(task, tmp_path, lines(*({**vars(sample), "nfe": 8} for sample in SAMPLES)))
    assert read_scores(tmp_path / "out") == {"format": "flowlm-scores", "version": 1, **scores}
    assert (scores["pass@1"], scores["rule"], scores["settings"]) == (0.5, "permissive", {"nfe": 8})
    verdicts = [json.loads(line) for line in (tmp_path / "out/verdicts.jsonl").read_text().splitlines()]
    assert [row["correct"] for row in verdicts] == [True, True, False, True, False, False]
    rules = {"permissive": True, "strict": False}
    assert verdicts[1] == {"id": "a", "seed": 43, "correct": True, "extracted": "1", "rules": rules}


def test_rows_without_seeds_or_ids_of_their_own(task, tmp_path):
    rows = [{"ID": 1.0, "response": 2}, {"id": 0, "response": "so\u2028 1"}, {"id": "a", "response": ""}]
    text = "\ufeff" + lines(*rows[:2]).replace("\n", "\r\n\r\n")
    scores = score_text(task, tmp_path, text)
    assert (scores["pass@1"], scores["pass@1_sd"]) == (1, None)
    rows = [{"id": name, "response": text} for name, text in [("a", "1"), ("a", ""), ("b", "2"), ("b", "2")]]
    scores = score_text(task, tmp_path, lines(*rows))
    assert (scores["pass@1_by_seed"], scores["unanswered"]) == ([1, 0.5], 1)


@pytest.mark.parametrize(
    ("second_line", "message"),
    [
        ('{"id": "b", "respo', "line 2: invalid JSON"),
        ('{"id": "b", "responses": "2"}', "line 2: no key 'response'; did you mean 'responses'"),
        ('{"id": "b", "response": null}', "line 2: 'response' must be a text"),
        ('{"id": "b", "response": "2"}', "line 2: some rows have a 'seed'"),
        ('{"id": "b", "response": "2", "seed": 0.5}', "line 2: 'seed' must be a whole number"),
        ("", "samples.jsonl: 1 of 2 samples are missing"),
    ],
)
def test_a_bad_samples_file_is_named_and_nothing_is_written(task, tmp_path, second_line, message):
    with pytest.raises(FlowlmError, match=message):
        score_text(task, tmp_path, lines({"id": "a", "response": "1", "seed": 0}) + second_line)
    assert not (tmp_path / "out").exists()
