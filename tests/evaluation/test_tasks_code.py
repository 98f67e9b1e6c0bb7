import shutil
import urllib.error

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowlm.errors import FlowlmError
from flowlm.evaluation.tasks import TaskConfig, check_task, code, load_task
from flowlm.evaluation.tasks.programs import longest_valid_lines, sanitize, sanitize_with_alias

pytestmark = pytest.mark.usefixtures("bubblewrap", "code_extra")

HUMANEVAL_PLUS = "evalplus/HumanEvalPlus-v0.1.10.jsonl.gz"
MBPP_PLUS = "evalplus/MbppPlus-v0.2.0.jsonl.gz"
MBPP = "mbpp/mbpp.jsonl"


def load(name, path, **options):
    task = load_task(TaskConfig(task=name, data=str(path), **options))
    return task, {problem.id: problem for problem in task.problems}


LINES = [
    "",
    " ",
    "def f(x):",
    "    return x",
    "x = (",
    "1)",
    "```",
    "Some prose here",
    '"""',
    "# note",
    "y = \\",
]


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(LINES), max_size=12).map("\n".join))
def test_the_fast_search_for_code_finds_what_evalplus_finds(text):
    from evalplus.sanitize import code_extract

    assert longest_valid_lines(text) == code_extract(text)


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("def g():\n    return 1\nprint(g())", "def g():\n    return 1\nf = g"),
        ("Here it is:\n```python\ndef g():\n    return 1\n```", "def g():\n    return 1\nf = g"),
        ("def g():\n    return 1\ndef f():\n    return 2", "def f():\n    return 2"),
        ("from math import sqrt as f\ndef g():\n    return 1", "from math import sqrt as f"),
        ("def g():\n    return 1\nf = len", "f = len"),
        ("def g():\n    return 1\ndef h():\n    return 2", "def g():\n    return 1\ndef h():\n    return 2"),
        ("not code at all", "not code at all"),
        ("", ""),
    ],
)
def test_alias_rule(response, expected):
    assert sanitize_with_alias(response, "f") == expected


@pytest.mark.parametrize("body", ["1" + " + 1" * 1500, "1" + " + 1" * 20000, "'\ud800'", "\0"], ids=range(4))
def test_degenerate_responses_do_not_crash_the_sanitizer(body):
    response = f"def f():\n    return {body}"
    assert sanitize(response, "f").startswith("def f():")
    assert sanitize_with_alias(response, "f").startswith("def f():")


@pytest.mark.parametrize(
    ("name", "path", "count", "ids"),
    [
        # A root checked by its residual, and floats.
        ("humaneval-plus", HUMANEVAL_PLUS, 164, ["HumanEval/32", "HumanEval/4"]),
        # Tests that call a helper from the prompt, or the function by its name.
        ("humaneval", "humaneval/HumanEval.jsonl.gz", 164, ["HumanEval/38", "HumanEval/33"]),
        # Tuples compared as sets, complex inputs, and match objects as outputs.
        ("mbpp-378", MBPP_PLUS, 378, ["Mbpp/2", "Mbpp/252", "Mbpp/737"]),
        # The first, the last, and a function that is itself called `check`.
        ("mbpp-500", MBPP, 500, ["11", "56", "510"]),
    ],
)
def test_canonical_programs_pass_and_empty_ones_fail(shared_data, name, path, count, ids):
    task, problems = load(name, shared_data / path)
    assert len(problems) == count
    pairs = [(problems[i], response) for i in ids for response in (problems[i].solution, "")]
    assert task.judge(pairs) == {rule: [True, False] * len(ids) for rule in ("alias", "no-alias")}


def test_base_tests_plus_tests_and_the_alias_each_make_a_difference(shared_data):
    right = "def greatest_common_divisor(a, b):\n    import math\n    return math.gcd(a, b)"
    responses = [
        right,
        right.replace("greatest_common_divisor", "gcd"),
        right + " if max(a, b) < 1000 else 0",
        right + " + 1",
        right.replace("import math", "while True: pass"),
        right.replace("import math", "import math; hoard = bytes(2**33)"),
    ]
    expected = {
        "humaneval": [True, True, True, False, False, False],
        "humaneval-plus": [True, True, False, False, False, False],
    }
    for name, with_alias in expected.items():
        task, problems = load(name, shared_data / HUMANEVAL_PLUS, limit=14, sandbox={"seconds": 1.0})
        judged = task.judge([(problems["HumanEval/13"], response) for response in responses])
        assert judged == {"alias": with_alias, "no-alias": [True, False, *with_alias[2:]]}


def test_mbpp500_prompts_lose_their_asserts_from_the_end(shared_data):
    task, problems = load("mbpp-500", shared_data / MBPP)
    assert list(problems) == [str(number) for number in range(11, 511)]
    text = "Write a python function to remove first and last occurrence of a given character from the string."
    first = f'{text}\n\nYour code should pass these tests:\nassert remove_Occ("hello","l") == "heo"'
    second = first + '\nassert remove_Occ("abcda","a") == "bcd"'
    assert problems["11"].question == second + '\nassert remove_Occ("PHP","P") == "H"'
    assert problems["11"].shorter_questions == (second, first, text)
    only_last_fails = "def f(s, c):\n    return {'hello': 'heo', 'abcda': 'bcd'}.get(s)"
    assert task.judge([(problems["11"], only_last_fails)])["alias"] == [False]


def test_a_sandbox_failure_stops_scoring_and_names_the_problem(shared_data):
    task, problems = load("mbpp-500", shared_data / MBPP, sandbox={"command": ["false"]})
    with pytest.raises(FlowlmError, match="problem 11: the sandbox failed"):
        task.judge([(problems["11"], "pass")])
    with pytest.raises(FlowlmError, match="the sandbox failed"):
        check_task(task.config)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(code, "find_spec", lambda name: None)
    with pytest.raises(FlowlmError, match=r"\.\[code\]"):
        check_task(TaskConfig(task="humaneval"))


def test_a_release_is_downloaded_once_and_verified(shared_data, tmp_path, monkeypatch):
    def offline(url, target):
        raise urllib.error.URLError("no route")

    def online(url, target):
        assert url.endswith("/mbppplus_release/releases/download/v0.2.0/MbppPlus.jsonl.gz")
        shutil.copy(shared_data / MBPP_PLUS, target)

    config = TaskConfig(task="mbpp-378")
    monkeypatch.setattr("evalplus.data.utils.CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("wget.download", offline)
    check_task(config)
    with pytest.raises(FlowlmError, match=r"cannot download.*no route"):
        load_task(config)
    monkeypatch.setattr("wget.download", online)
    problems = load_task(config).problems
    monkeypatch.setattr("wget.download", offline)
    assert len(problems) == 378
    assert load_task(config).problems == problems
    (cached,) = tmp_path.iterdir()
    cached.write_bytes(cached.read_bytes()[:-1000])
    with pytest.raises(FlowlmError, match="delete it"):
        load_task(config)
