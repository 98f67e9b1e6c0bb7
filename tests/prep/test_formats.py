import json
import random
from fractions import Fraction

import pytest

from flowlm.data.tables import Table, read_rows
from flowlm.errors import FlowlmError
from flowlm_prep.columns import Source, find_columns
from flowlm_prep.examples import Dropped
from flowlm_prep.formats import boxed_response, make_example, numeric_response, python_response
from prep.corpora import losses, shipped_data, texts


def example(row, **settings):
    source = Source(path="rows.jsonl", **settings)
    made = make_example(row, find_columns(source, row, "row 1"), source.format)
    return made.prompt, made.response


@pytest.mark.parametrize(
    ("solution", "answer", "expected"),
    [
        ("So \\boxed{1,200}.", "1,200", "So \\boxed{1,200}.\n#### 1200"),
        ("Work.\n#### 3", "-.5", "Work.\n#### -0.5"),
        ("", "3/4", "#### 3/4"),
        ("The answer is: near.\n#### 7\nThe answer is: 7", None, "The answer is: near.\n#### 7"),
        ("Work.\n#### 1,000", None, "Work.\n#### 1000"),
    ],
)
def test_numeric_responses(solution, answer, expected):
    assert numeric_response(solution, answer) == expected


@pytest.mark.parametrize(
    "answer", ["", "1/0", "1/00", "1,2", "12,34", "5.", "1e3", "$5", "5\n6", "\u0665", "1.5/2"]
)
def test_other_answers_are_not_numbers(answer):
    with pytest.raises(Dropped, match="not a number"):
        numeric_response("Work.", answer)


def test_a_marker_inside_the_rationale_drops_the_row():
    with pytest.raises(Dropped, match="inside the rationale"):
        numeric_response("#### Step 1\nWork.", "5")


def test_numbers_keep_their_value():
    rng = random.Random(0)
    for _ in range(300):
        whole, divisor = rng.randrange(-(10**8), 10**8), rng.randrange(1, 200)
        for written, value in (
            (f"{whole:,}", whole),
            (f"{whole / 100:,.2f}", Fraction(whole, 100)),
            (f"{whole}/{divisor}", Fraction(whole, divisor)),
        ):
            assert Fraction(numeric_response("", written).removeprefix("#### ")) == value


@pytest.mark.parametrize(
    "answer", [r"\frac{1}{2}", r"\{1", r"\$5\%", r"\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}"]
)
def test_boxed_responses(answer):
    assert boxed_response("Work.", answer) == "Work.\nFinal answer: $\\boxed{" + answer + "}$"


@pytest.mark.parametrize(
    "answer", ["", "{1", "}{", "$5", "5%", "#", "a & b", r"\\%", "1\\", r"\begin{cases} a \end{cases} & b"]
)
def test_answers_that_would_break_the_box(answer):
    with pytest.raises(Dropped):
        boxed_response("Work.", answer)


def test_python_responses():
    assert python_response("```python\nx = '\\d'\n```") == python_response("x = '\\d'") == "x = '\\d'"
    for text in (
        "Here:\n```python\nx = 1\n```",
        "```python\nx\n```\nor\n```python\ny\n```",
        "def f(:",
        "x\0",
    ):
        with pytest.raises(Dropped, match="not valid Python"):
            python_response(text)


def test_chats():
    system, question = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+2?"}
    answer = {"role": "assistant", "content": [{"type": "text", "text": "4"}]}
    assert example({"messages": [question, answer]}) == ("2+2?", "4")
    assert example({"messages": json.dumps([system, question, answer])}) == ("Be brief.\n\n2+2?", "4")
    assert example({"messages": [question, answer] * 2}) == ("User: 2+2?\n\nAssistant: 4\n\nUser: 2+2?", "4")
    shared = [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}]
    assert example({"conversations": shared}) == ("2+2?", "4")
    with pytest.raises(Dropped, match="does not end with the assistant"):
        example({"messages": [question, answer, question]})


def test_named_columns():
    row = {"instruction": "Add.", "input": "1 2", "output": "3"}
    assert example(row, prompt=["Instruction", "input"]) == ("Add.\n\n1 2", "3")
    assert example({**row, "input": ""}, prompt=["instruction", "input"]) == ("Add.", "3")


def test_multiple_choice_in_separate_columns():
    row = {"question": "Odd?", "a": "2", "b": "3", "answer": "b"}
    settings = {"format": "multiple_choice", "choices": ["A", "B"]}
    assert example(row, **settings) == ("Odd?\nA. 2\nB. 3", "Final answer: B")
    with pytest.raises(FlowlmError, match="'2' is none of A-B or 0-1"):
        example({**row, "answer": 2}, **settings)


def test_the_gsm8k_corpus(bench, shared_data):
    paths = [shared_data / name / "sample.jsonl" for name in ("openmathinstruct2", "metamathqa")]
    openmath, metamath = (list(read_rows(Table(path=str(path)))) for path in paths)
    tokens = bench.prepare(**{**shipped_data("gsm8k", *paths), "max_prompt_tokens": 512, "validation": None})
    assert texts(tokens) == [
        (f"Question: {openmath[2]['problem']}\nAnswer:", f" {openmath[2]['generated_solution']}\n#### 45"),
        *(
            (f"Question: {row['query']}\nAnswer:", " " + row["response"].split("\nThe answer is")[0])
            for row in metamath[1:]
        ),
    ]
    assert [losses(tokens, 0), losses(tokens, 1)] == [
        {"not selected by problem_source": 2},
        {"not selected by type": 1},
    ]


def test_the_math_corpus(bench):
    answers = [("Find x.", "1"), ("Find x.", "1"), ("Find y.", "2"), ("Find  y.", "3"), ("Find Y.", "4")]
    rows = [
        {"problem": problem, "generated_solution": "So.", "expected_answer": answer, "problem_source": "math"}
        for problem, answer in answers
    ]
    tokens = bench.prepare(**{**shipped_data("math", bench.file(rows)), "validation": None})
    assert texts(tokens) == [
        (f"Question: Find {name}.\nStep-by-Step Answer:", f" So.\nFinal answer: $\\boxed{{{answer}}}$")
        for name, answer in ("x1", "x1", "Y4")
    ]
    assert losses(tokens) == {"rows disagree on the answer": 2}


def test_the_code_corpus(bench):
    def row(task, output, lowest=4):
        scores = {"requirement_conformance": 5, "logical_correctness": "5", "edge_case_consideration": lowest}
        judgement = {name: {"score": score, "justification": "."} for name, score in scores.items()}
        return {
            "input": task,
            "output": output,
            "llm_judgement": json.dumps(judgement),
            "average_test_score": "0",
        }

    rows = [
        row("Set x.", "x = 0", lowest=3),
        row("Set x.", "x = = 1"),
        row("Set x.", "```python\r\nx = 2\r\n```\n"),
        row("set  X.", "x = 3"),
        row("Set y.", "y = 4"),
        {**row("Set z.", "z = 5"), "llm_judgement": "{cut off"},
    ]
    tokens = bench.prepare(**shipped_data("code", bench.file(rows)))
    prompt = "Write a complete Python solution. Return only code.\n\nSet {}.\n\nPython solution:\n"
    assert texts(tokens) == [(prompt.format("x"), "x = 2"), (prompt.format("y"), "y = 4")]
    assert losses(tokens) == {
        "low llm_judgement": 1,
        "not valid Python": 1,
        "repeated question": 1,
        "no score requirement_conformance": 1,
    }


def test_the_mmlu_corpus(bench):
    row = {"question": "Prime?", "subject": "", "choices": ["4", "6", "7", "9"], "answer": 2}
    prompt = "Question: Prime?\nA. 4\nB. 6\nC. 7\nD. 9\nAnswer:"
    assert texts(bench.prepare(**shipped_data("mmlu", bench.file([row])))) == [(prompt, " Final answer: C")]
    rationales = ["7 is.", "7 is. Final answer: (c).", "9 is.\nFinal answer: D"]
    path = bench.file([{**row, "rationale": rationale} for rationale in rationales], "reasoned.jsonl")
    tokens = bench.prepare(**shipped_data("mmlu", path))
    assert texts(tokens) == [(prompt, " 7 is.\nFinal answer: C")] * 2
    assert losses(tokens) == {"rationale reaches another answer": 1}
