"""The text of a multiple-choice question, which must be the same in training and evaluation."""

from collections.abc import Sequence
from string import ascii_uppercase


def format_question(question: str, choices: Sequence[str]) -> str:
    """The question, then one line per choice: "A. ...", "B. ..."."""
    lines = [f"{ascii_uppercase[index]}. {choice.strip()}" for index, choice in enumerate(choices)]
    return "\n".join([question.strip(), *lines])
