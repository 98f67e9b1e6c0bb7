"""Generated word problems with worked answers: the corpora `synthetic:arithmetic` and `synthetic:sums`."""

import itertools

from flowlm.errors import FlowlmError
from flowlm.randomness import derive_rng

TEST_ROWS = 1000

_NAMES = ("Tom", "Ann", "Sam", "Mary", "Ben", "Kate", "Paul", "Rose")
_THINGS = ("apples", "books", "coins", "eggs", "pens", "stamps", "shells", "cards")
_STORIES = (
    ("+", "{name} has {a} {things} and buys {b} more. How many now?"),
    ("+", "{name} finds {a} {things}, then {b} more. How many in all?"),
    ("-", "{name} has {a} {things} and loses {b}. How many are left?"),
    ("-", "{name} had {a} {things} but sold {b}. How many remain?"),
    ("*", "{name} has {a} bags of {b} {things}. How many in all?"),
    ("*", "{name} fills {a} boxes with {b} {things} each. How many?"),
)


def arithmetic_rows(split: str) -> list[dict[str, str]]:
    """One-digit sums, differences and products."""
    rows = []
    digits = range(2, 10)
    for (sign, story), name, things, a, b in itertools.product(_STORIES, _NAMES, _THINGS, digits, digits):
        result = {"+": a + b, "-": a - b, "*": a * b}[sign]
        if result >= 0:
            question = story.format(name=name, things=things, a=a, b=b)
            rows.append({"question": question, "answer": f"{a} {sign} {b} = {result}\n#### {result}"})
    return _split_of(rows, "arithmetic", split)


def sum_rows(split: str) -> list[dict[str, str]]:
    """Products by repeated addition: the answers' lengths vary sixfold, and the questions' do not show it."""
    rows = []
    verbs = ("packs", "counts")
    for name, verb, things, count, each in itertools.product(
        _NAMES, verbs, _THINGS, range(2, 10), range(2, 6)
    ):
        steps = ", ".join(f"{each * done}+{each}={each * (done + 1)}" for done in range(1, count))
        question = f"{name} {verb} {things}: {count}x{each}?"
        rows.append({"question": question, "answer": f"{steps}\n#### {count * each}"})
    return _split_of(rows, "sums", split)


def _split_of(rows: list[dict[str, str]], corpus: str, split: str) -> list[dict[str, str]]:
    """In a fixed shuffled order. No question is in both splits."""
    if split not in ("train", "test"):
        raise FlowlmError(f"synthetic:{corpus} has the splits 'train' and 'test', not '{split}'")
    order = derive_rng(corpus).permutation(len(rows))
    return [rows[i] for i in (order[:TEST_ROWS] if split == "test" else order[TEST_ROWS:])]
