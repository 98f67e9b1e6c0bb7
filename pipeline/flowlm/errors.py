"""Errors that the user can act on."""

import difflib
from collections.abc import Iterable


class FlowlmError(Exception):
    """Bad input or a refused action. The command line prints it as one line, without a traceback."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest choice, or else all of them."""
    names = sorted(choices)
    nearest = difflib.get_close_matches(word, names, n=1)
    return f"did you mean '{nearest[0]}'?" if nearest else f"choose from: {', '.join(names)}"


def first_line(error: BaseException) -> str:
    """What a library's exception says, short enough to quote."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
