import itertools
import random
import re
import string

import pytest

from flowlm.data.tables import Table, read_rows
from flowlm.errors import FlowlmError
from flowlm_prep.decontamination import HeldOutIndex
from flowlm_prep.groups import SimilarQuestions, find_groups
from flowlm_prep.prepare import HeldOut
from flowlm_prep.similarity import words_of
from prep.corpora import benchmark_of, losses, shipped_data, texts, unrelated_rows


def rows_of(path):
    return list(read_rows(Table(path=str(path))))


def matches(held_out, questions):
    return HeldOutIndex([benchmark_of("exam", held_out)]).match_questions(list(map(words_of, questions)))


def with_words_changed(question, count, rng):
    words = list(re.finditer(r"\b[A-Za-z]{2,}\b", question))
    for word in sorted(rng.sample(words, min(count, len(words))), key=lambda word: -word.start()):
        question = question[: word.start()] + rng.choice(["zebra", "lamp", ""]) + question[word.end() :]
    return question


def without_punctuation(question, replacement=""):
    return re.sub(f"[{re.escape(string.punctuation)}]", replacement, question)


@pytest.mark.parametrize(
    ("file", "column"),
    [("gsm8k/test.jsonl", "question"), ("math500/test.jsonl", "problem"), ("mbpp/mbpp.jsonl", "text")],
)
def test_every_planted_near_duplicate_is_found(shared_data, file, column):
    rng = random.Random(0)
    questions = [row[column] for row in rows_of(shared_data / file)]
    planted = []
    for question in questions:
        planted += [question.upper(), without_punctuation(question), without_punctuation(question, " ")]
        planted.append(with_words_changed(question, 1, rng))
        if len(question.split()) >= 6:
            planted.append(with_words_changed(question, 2, rng).lower())
    assert [text for text, name in zip(planted, matches(questions, planted), strict=True) if not name] == []


def test_gsm8k_train_loses_only_its_copies_of_test_problems(shared_data):
    train, test = (
        [r["question"] for r in rows_of(shared_data / f"gsm8k/{n}.jsonl")] for n in ("train", "test")
    )
    found = [question[:22] for question in itertools.compress(train, matches(test, train))]
    # The test set has "Max bought stamps..." and "A plane travels 1200 miles...", with other numbers.
    assert found == ["Bella bought stamps at", "A train travels 270 mi", "A train travels 360 mi"]


@pytest.mark.parametrize(
    ("held_out", "question", "leaks"),
    [
        ("What is the capital of France?", "what's the capital of france", True),
        ("What is the capital of France?", "What was the capital of Spain?", True),
        ("What is the capital of France?", "What is the boiling point of lead?", False),
        ("Define entropy.", "Define enthalpy.", False),
        ("小明有三个苹果又买了五个现在有几个", "小红有三个苹果又买了五个现在有几个", True),
        ("小明有三个苹果又买了五个现在有几个", "火车每小时行驶六十公里", False),
        ("Сколько яблок осталось", "Какова скорость поезда", False),
        ("???", "+++", False),
    ],
)
def test_short_questions(held_out, question, leaks):
    assert matches([held_out], [question]) == ["exam" if leaks else None]


def test_leaks_leave_the_shards_with_their_whole_group(bench):
    clean = unrelated_rows(20)
    secret, rephrased = (row["question"] for row in unrelated_rows(2, seed=1))
    planted = [
        {"question": secret.upper() + "?"},
        {"question": f"Think hard, show all your steps, and put the result of this in a box: {secret}"},
        {"question": rephrased, "original": secret},
        {"question": rephrased + " again"},
    ]
    path = bench.file([{"answer": "leak", "original": "", **row} for row in planted + clean])
    source, benchmarks = {"path": path, "origin": "original"}, [benchmark_of("exam", [secret])]
    tokens = bench.prepare(benchmarks, train=source)
    assert [response for _, response in texts(tokens)] == [f" {row['answer']}" for row in clean]
    assert losses(tokens) == {"matches a question of exam": 2, "grouped with a match of exam": 2}
    assert len(texts(bench.prepare(benchmarks, train=source, decontaminate=False))) == 24


def test_each_turn_of_a_chat_is_checked_and_a_shared_system_prompt_joins_nothing(bench):
    system = " ".join(row["question"] for row in unrelated_rows(9, seed=1))

    def chat(*questions):
        turns = [("system", system), *(t for q in questions for t in (("user", q), ("assistant", "Yes.")))]
        return {"messages": [{"role": role, "content": content} for role, content in turns]}

    rows = [chat("Hello", "Is 91 a prime?"), *(chat(row["question"]) for row in unrelated_rows(3))]
    tokens = bench.prepare([benchmark_of("exam", ["Is 91 a prime?"])], train=bench.file(rows), canvas=2048)
    assert losses(tokens) == {"matches a question of exam": 1}


def test_training_on_the_benchmark_stops(bench):
    rows = unrelated_rows(4)
    with pytest.raises(FlowlmError, match=r"4 of 4 rows .* data\.decontaminate=false"):
        bench.prepare([benchmark_of("exam", [row["question"] for row in rows])], train=bench.file(rows))


def test_code_tasks_leak_by_description_or_by_solution(bench, shared_data):
    humaneval = rows_of(shared_data / "humaneval" / "HumanEval.jsonl.gz")
    mbpp = rows_of(shared_data / "mbpp" / "mbpp.jsonl")[10:510]
    tests = "\n\nYour code should pass these tests:\n"
    benchmarks = [
        benchmark_of(
            "humaneval", [HeldOut(r["prompt"], r["prompt"] + r["canonical_solution"]) for r in humaneval]
        ),
        benchmark_of(
            "mbpp-500", [HeldOut(r["text"] + tests + "\n".join(r["test_list"]), r["code"]) for r in mbpp]
        ),
    ]
    rows = [{"input": row["text"], "output": "pass"} for row in mbpp]
    rows += [{"input": humaneval[0]["prompt"].split('"""')[1].split(">>>")[0], "output": "pass"}]
    rows += [
        {"input": "Count.", "output": "def strlen(string: str) -> int:  # easy\n\treturn len( string )"},
        {"input": "Count twice.", "output": "def strlen(string: str) -> int:\n    return 2 * len(string)"},
    ]
    data = shipped_data("code", bench.file(rows))
    data["train"][0]["at_least"] = {}
    tokens = bench.prepare(benchmarks, **data, max_dropped=1)
    assert [response for _, response in texts(tokens)] == [rows[-1]["output"]]
    assert losses(tokens) == {
        "matches a question of mbpp-500": 500,
        "matches a question of humaneval": 1,
        "matches a solution of humaneval": 1,
    }


def test_groups_equal_those_from_comparing_every_pair():
    rng = random.Random(0)
    questions = []
    for _ in range(40):
        words = [f"w{rng.randrange(10_000)}" for _ in range(40)]
        for _ in range(6):
            questions.append(words.copy())
            for position in rng.sample(range(40), rng.randrange(1, 4)):
                words[position] = f"v{rng.randrange(10_000)}"
    rng.shuffle(questions)
    grams = {n: [{tuple(q[i : i + n]) for i in range(41 - n)} for q in questions] for n in (5, 8)}
    expected = list(range(len(questions)))
    for a, b in itertools.combinations(range(len(questions)), 2):
        jaccard = {n: len(sets[a] & sets[b]) / len(sets[a] | sets[b]) for n, sets in grams.items()}
        if jaccard[5] >= 0.55 or jaccard[8] >= 0.40:
            low, high = sorted((expected[a], expected[b]))
            expected = [low if group == high else group for group in expected]
    similar = SimilarQuestions()
    similar.extend(questions)
    assert 40 < len(set(expected)) < 200
    assert find_groups(len(questions), [], similar).tolist() == expected
