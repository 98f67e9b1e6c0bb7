import csv
import json
from dataclasses import replace
from fractions import Fraction

import huggingface_hub
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowlm.data.multiple_choice import format_question
from flowlm.errors import FlowlmError
from flowlm.evaluation.tasks import TASKS, Problem, TaskConfig, check_task, load_task, task_identity

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def task_named(name, **options):
    return TASKS[name](TaskConfig(task=name, **options))


def verdicts(name, gold, response):
    return [column[0] for column in task_named(name).judge([(Problem("0", "?", gold), response)]).values()]


def file_config(tmp_path, text, task="numeric", name="problems.csv", **options):
    (tmp_path / name).write_bytes(text.encode())
    return TaskConfig(task=task, data=str(tmp_path / name), **options)


def jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("gold", "response", "permissive", "strict"),
    [
        ("18", "9 * 2\n#### 18", True, True),
        ("18", "#### 18 and then 7", True, True),
        ("18", "#### 7\n#### 18", True, True),
        ("18", "####18", True, False),
        ("18", "#### $18", True, False),
        ("18", "#### 18.0", True, False),
        ("18", "#### 36/2", True, False),
        ("18", "The Answer Is 18, not 7", True, False),
        ("18", "7 eggs give 18.", True, False),
        ("18", "#### 18\nanswer: 7", False, True),
        ("18", "It is 18. The answer is unclear", False, False),
        ("18", "#### 180", False, False),
        ("18", "#### -18", False, False),
        ("1200", "#### 1,200", True, True),
        ("-3", "#### -3", True, True),
        ("0.5", "#### .50", True, False),
        ("1/3", "#### 2/6", True, False),
        ("1/3", "#### 0.3333", False, False),
        ("0", "#### 1/0", False, False),
        ("0", "#### 0/0", False, False),
        ("0", "", False, False),
        pytest.param("9", "#### " + "9" * 5000, False, False, id="endless"),
    ],
)
def test_numeric_rules(gold, response, permissive, strict):
    assert verdicts("gsm8k", gold, response) == [permissive, strict]


@quick
@given(st.integers(-(10**12), 10**12), st.integers(1, 1000), st.integers(1, 50))
def test_every_spelling_of_a_number_extracts_to_its_value(numerator, denominator, factor):
    extract = task_named("numeric").extract
    answer = extract(f"#### {numerator:,}/{denominator}")
    assert Fraction(answer) == Fraction(numerator, denominator)
    assert extract(f"so {numerator * factor}/{denominator * factor}.") == answer == extract(answer)


@quick
@given(st.lists(st.sampled_from([*"0019,./-+ \n٣²", "####", "answer is"])).map("".join))
def test_any_text_extracts_to_a_number_or_nothing(text):
    answer = task_named("numeric").extract(text)
    assert answer is None or Fraction(answer) is not None


def test_all_published_gsm8k_labels_are_reproduced(shared_data):
    task = load_task(TaskConfig(task="gsm8k", data=str(shared_data / "gsm8k")))
    rows = jsonl(shared_data / "gsm8k/example_model_solutions.jsonl")
    published = [
        (problem, entry)
        for problem, row in zip(task.problems, rows, strict=True)
        for entry in row.values()
        if isinstance(entry, dict)
    ]
    assert len(published) == 5276
    judged = task.judge([(problem, entry["solution"]) for problem, entry in published])
    assert judged["permissive"] == [entry["is_correct"] for _, entry in published]


@pytest.mark.parametrize(
    ("gold", "response", "expected"),
    [
        ("New York", "New York", [True, True]),
        ("New York", " new  york.", [True, False]),
        ("New York", "Not Boston. The answer is:\nNew York\nThanks", [True, False]),
        ("Reasons\n#### Café", "cafe\u0301", [True, False]),
        ("New York", "York", [False, False]),
        ("C++", "C", [False, False]),
        ("-1", "1", [False, False]),
    ],
)
def test_exact_rules(gold, response, expected):
    assert verdicts("exact", gold, response) == expected


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("Not A.\nFinal answer: B\n", [True, True, False]),
        (" B\n", [True, False, True]),
        ("so the final answer: b, I think", [True, False, False]),
        ("Final answer: A\nFinal answer: B", [True, False, False]),
        ("Final answer: B\nFinal answer: A", [False, False, False]),
        ("Final answer: Both", [False, False, False]),
        ("B is tempting", [False, False, False]),
        ("", [False, False, False]),
    ],
)
def test_mmlu_rules(response, expected):
    assert verdicts("mmlu", "B", response) == expected


def test_mmlu_is_read_alike_in_all_its_forms(tmp_path):
    hub_row = json.dumps({"question": "Why?", "choices": ["w", "w", "y", "0"], "answer": 0})
    forms = {
        "hub.jsonl": hub_row,
        "original.csv": "Why?,w,w,y,0,A",
        "named.csv": "Answer;Question;A;B;C;D\na;Why?;w;w;y;0",
    }
    for name, text in forms.items():
        problems = load_task(file_config(tmp_path, text, "mmlu", name)).problems
        assert problems == [Problem("0", "Why?\nA. w\nB. w\nC. y\nD. 0", "A")]


def test_mmlu_folder_gives_its_test_files(shared_data):
    rows = []
    for path in sorted((shared_data / "mmlu/test").iterdir()):
        with path.open(encoding="utf-8") as file:
            rows += csv.reader(file)
    problems = load_task(TaskConfig(task="mmlu", data=str(shared_data / "mmlu"))).problems
    assert len(problems) == 731
    assert [(p.question, p.answer) for p in problems] == [(format_question(r[0], r[1:5]), r[5]) for r in rows]


@pytest.mark.parametrize(
    ("gold", "response", "expected"),
    [
        (r"\frac{1}{2}", "First $3$.\nFinal answer: $\\boxed{0.5}$", True),
        (r"\frac{1}{2}", "$\\boxed{\\frac{1}\n{2}}$, where $x = 3$", True),
        (r"2\sqrt{2}", r"$\boxed{\sqrt{8}}$", True),
        ("12", "The answer is 12", True),
        ("(1,2)", r"$\boxed{(2,1)}$", False),
        ("0", r"$\boxed{\frac{1}{0}}$", False),
        ("0", r"$\boxed{\frac{", False),
        ("0", "", False),
    ],
)
def test_math_rule(gold, response, expected):
    assert verdicts("math500", gold, response) == [expected]


def test_equal_math_answers_vote_together():
    extract = task_named("math500").extract
    assert {extract(rf"$\boxed{{{half}}}$") for half in ("0.5", r"\dfrac12", "1/2")} == {"1/2"}
    assert extract("no idea") is None


def test_math500s_own_solutions_are_right(shared_data):
    path = shared_data / "math500/test.jsonl"
    task = load_task(TaskConfig(task="math500", data=str(path)))
    pairs = [(problem, row["solution"]) for problem, row in zip(task.problems, jsonl(path), strict=True)]
    assert task.problems[0].id == "test/precalculus/807.json"
    assert task.judge(pairs) == {"math-verify": [True] * 500}


def test_the_headline_rule_can_be_chosen():
    judged = task_named("gsm8k", rule="strict").judge([(Problem("0", "?", "1"), "1")])
    assert list(judged.items()) == [("strict", [False]), ("permissive", [True])]


def test_a_users_file_with_its_own_columns(tmp_path):
    text = '\ufeffKey;Problem;Result\r\nx;Sum?;1,200\r\n\r\ny;Half?;"1 / 2\r\n#### 0.5"\r\nz;Tiny?;1E-05\r\n'
    config = file_config(tmp_path, text, id_column="key", question_column="Problem", answer_column="RESULT")
    expected = [Problem("x", "Sum?", "1200"), Problem("y", "Half?", "0.5"), Problem("z", "Tiny?", "0.00001")]
    assert [replace(p, worked_answer=None) for p in load_task(config).problems] == expected
    config = file_config(tmp_path, "question,answer\nq,180.0\nr,\N{MINUS SIGN}3")
    assert [problem.answer for problem in load_task(config).problems] == ["180", "-3"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("question,answers\nq,1", {}, r"problems.csv line 2: no column 'answer'; did you mean 'answers'"),
        ("question,answer\nq,1\nq,many", {}, "line 3: the answer 'many' is not a number"),
        ("question;answer\nq;2,5", {}, "line 2: the answer '2,5' is not a number"),
        ("question,answer\nq,1/0", {}, "not a number"),
        ("question,answer\nq,", {}, "'answer' is empty"),
        ("id,question,answer\na,q,1\na,q,2", {}, "line 3: the id 'a' is used twice"),
        ("question,answer\nq,1", {"id_column": "key"}, "no column 'key'"),
        ("question,answer\n", {}, "has no numeric problems"),
        ("question,answer\nq,1", {"rule": "strikt"}, "did you mean 'strict'"),
        ("question,answer\nq,1", {"task": "gsm8"}, "did you mean 'gsm8k'"),
        ("q,w,x,y,z,E", {"task": "mmlu"}, "line 1: the answer must be A to D"),
    ],
)
def test_check_names_what_is_wrong(tmp_path, text, options, message):
    with pytest.raises(FlowlmError, match=message):
        check_task(file_config(tmp_path, text, **options))


def test_a_users_task_needs_a_file_that_exists(tmp_path):
    with pytest.raises(FlowlmError, match="needs data"):
        check_task(TaskConfig(task="exact"))
    with pytest.raises(FlowlmError, match="no such file"):
        check_task(TaskConfig(task="exact", data=str(tmp_path / "absent.csv")))


def test_published_sources_are_checked_and_named_without_loading_them(tmp_path, monkeypatch):
    # These two are not pinned, so the Hub would be asked for their commit.
    heads, resolve = {"EdinburghNLP/xsum": "a" * 40, "wmt/wmt14": "b" * 40}, huggingface_hub.resolve_revision
    monkeypatch.setattr(
        huggingface_hub,
        "resolve_revision",
        lambda path, revision, **options: resolve(path, revision=revision or heads[path], **options),
    )
    for name in ("gsm8k", "math500", "mmlu"):
        check_task(TaskConfig(task=name))
    names = TASKS.keys() - {"numeric", "exact"}
    assert len({task_identity(TaskConfig(task=name), tmp_path) for name in names}) == len(names)


def test_identity_follows_the_problems_and_not_the_scoring(tmp_path):
    def identity(text="question,answer\nq,1\nr,2", **options):
        return task_identity(file_config(tmp_path, text, **options), tmp_path / "cache")

    assert identity() == identity(rule="strict", sandbox={"seconds": 1.0}) == identity(name="moved.csv")
    others = [identity("question,answer\nq,1\nr,30"), identity(limit=1), identity(question_column="answer")]
    assert len({identity(), *others}) == 4


def test_data_means_the_test_split_unless_it_says_otherwise():
    config = TaskConfig(task="numeric", data="synthetic:arithmetic")
    assert len(load_task(config).problems) == 1000
    assert TaskConfig.model_validate(config.model_dump()) == config
    assert TaskConfig(task="numeric", data={"path": "x", "split": "train"}).data.split == "train"
