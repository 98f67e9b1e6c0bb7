"""Undoing the word tokenisation of older corpora, by the rules behind published perplexities.

Each is a list of (pattern, replacement), applied in order. Their oddities are kept for comparability.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

Detokenizer = Literal["wiki", "ptb", "lm1b", "lambada", "wiki+lm1b"]
# A text without the cue cannot match, and looking for the cue is far quicker than running the pattern.
_Rule = tuple[str, Callable[[str], str]]


def _swap(old: str, new: str) -> _Rule:
    return old, lambda text: text.replace(old, new)


def _sub(cue: str, pattern: str, replacement: str) -> _Rule:
    return cue, partial(re.compile(pattern).sub, replacement)


def _trim_inside(pair: str, inside: str) -> _Rule:
    left, right = map(re.escape, pair)
    return _sub(pair[0], left + inside.replace("X", right) + right, rf"{pair[0]}\1{pair[1]}")


_WIKI = [
    _swap("s '", "s'"),
    *(_swap(f" @{mark}@ ", mark) for mark in "-,."),
    *(_swap(f" {mark} ", f"{mark} ") for mark in ":;.!?,"),
    *(_trim_inside(pair, r"\s*([^X]*?)\s*") for pair in ("()", "[]", "{}", '""', "''")),
    *(_swap(" ".join("=" * count), "=" * count) for count in (4, 3, 2)),
    _swap(" ° ", "°"),
    _swap(" \n", "\n"),
    _swap("\n ", "\n"),
    _swap(" N ", " 1 "),
    _swap(" 's", "'s"),
]
_PTB = [
    _swap(" 's", "'s"),
    _swap("s ' ", "s' "),
    _swap(" n't", "n't"),
    _swap(" \n ", "\n"),
    _swap("\\/", "/"),
    _sub(" N ", "(?<= )N(?= )", "1"),
    _swap("$ 1", "$1"),
    _swap("# 1", "#1"),
    _swap("<unk>", "?"),
]
_LM1B = [
    _swap("http : / / ", "http://"),
    _swap("https : / / ", "https://"),
    _sub(" '", r" ('\w+)", r"\1"),
    _sub(" . ", r" (\w+) \. ", r" \1. "),
    _sub(" .", r" (\w+) \.$", r" \1."),
    *(_swap(f" {mark} ", f"{mark} ") for mark in "?!"),
    *(_sub(f" {mark}", rf" \{mark}$", mark) for mark in "?!"),
    *(_swap(f" {mark} ", f"{mark} ") for mark in ",:;"),
    _swap(" / ", "/"),
    *(_trim_inside(pair, " ([^X]+) ") for pair in ('""', "''")),
    _sub("( ", r"\( ([^()]+) \)", r"(\1)"),
    _sub("[ ", r"\[ ([^\[\]]+) \]", r"[\1]"),
    _swap("$ ", "$"),
    _swap("£ ", "£"),
]
_LAMBADA = [_swap("“", '"'), _swap("”", '"'), ("", lambda text: f"\n{text.strip()}")]
_RULES: dict[Detokenizer, Sequence[_Rule]] = {
    "wiki": _WIKI,
    "ptb": _PTB,
    "lm1b": _LM1B,
    "lambada": _LAMBADA,
    "wiki+lm1b": _WIKI + _LM1B,
}


def detokenize(text: str, name: Detokenizer) -> str:
    for cue, apply in _RULES[name]:
        if cue in text:
            text = apply(text)
    return text
