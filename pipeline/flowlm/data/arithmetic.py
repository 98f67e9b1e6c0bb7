"""Generated word problems with worked answers: the corpus `synthetic:arithmetic`."""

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
    """Every problem of a split, in a fixed shuffled order. No question is in both splits."""
    if split not in ("train", "test"):
        raise FlowlmError(f"synthetic:arithmetic has the splits 'train' and 'test', not '{split}'")
    rows = []
    digits = range(2, 10)
    for (sign, story), name, things, a, b in itertools.product(_STORIES, _NAMES, _THINGS, digits, digits):
        result = {"+": a + b, "-": a - b, "*": a * b}[sign]
        if result >= 0:
            question = story.format(name=name, things=things, a=a, b=b)
            rows.append({"question": question, "answer": f"{a} {sign} {b} = {result}\n#### {result}"})
    order = derive_rng("arithmetic").permutation(len(rows))
    return [rows[i] for i in (order[:TEST_ROWS] if split == "test" else order[TEST_ROWS:])]
