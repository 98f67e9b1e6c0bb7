"""When two questions count as the same problem."""

import re
import unicodedata
from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein
from rensa import RMinHash

Words = Sequence[str]

_MINHASH_SEED = 20260702
# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+(?:\.\d+)?|[{_UNSPACED}]")
_PUNCTUATION = re.compile(r"[^\w\s]")
_SHORTEST_QUOTED = 10


def collapsed(text: str) -> str:
    """Texts that differ only in white space or Unicode composition are one text."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def words_of(text: str) -> list[str]:
    """The words without case or punctuation. A text that has none is its own one word."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return _WORD.findall(folded) or [collapsed(folded)]


def spellings(text: str) -> list[list[str]]:
    """The words as written, and as in copies that lost the punctuation: "2.50" as "250" and as "2 50"."""
    bare = _PUNCTUATION.sub("", text)
    copies = (text, bare, bare.replace("_", ""), _PUNCTUATION.sub(" ", text))
    return [words_of(copy) for copy in copies if copy.strip()]


def shingles(words: Words, size: int) -> list[str]:
    """Every run of `size` words, or the whole of a shorter text."""
    return list(map(" ".join, zip(*(words[i:] for i in range(size)), strict=False))) or [" ".join(words)]


def minhashes(shingle_lists: list[list[str]], permutations: int) -> list[RMinHash]:
    return RMinHash.from_token_sets(shingle_lists, permutations, _MINHASH_SEED)


def _jaccard(first: Words, second: Words, size: int) -> float:
    a, b = set(shingles(first, size)), set(shingles(second, size))
    shared = len(a & b)
    return shared / (len(a) + len(b) - shared)


def overlap(first: Words, second: Words, coverage: float) -> bool:
    """The published rule: one text covers that share of the other, or they share most of their n-grams."""
    shorter, longer = sorted((" ".join(first), " ".join(second)), key=len)
    if len(shorter) >= coverage * len(longer) and shorter in longer:
        return True
    five = _jaccard(first, second, 5)
    return five >= 0.55 or (five > 0 and _jaccard(first, second, 8) >= 0.40)


def leaks(question: Words, held_out: Words) -> bool:
    """Stricter than `overlap`, under which one changed word hides a question of up to twenty."""
    edits = max(min(2, len(held_out) // 3), len(held_out) // 8)
    if Levenshtein.distance(question, held_out, score_cutoff=edits) <= edits:
        return True
    if len(held_out) >= _SHORTEST_QUOTED and f" {' '.join(held_out)} " in f" {' '.join(question)} ":
        return True
    return overlap(question, held_out, coverage=0.85)
