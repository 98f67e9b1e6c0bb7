"""Problem groups: questions that are near-duplicates of each other, or derived from one another."""

from array import array
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from flowlm.errors import FlowlmError
from flowlm.progress import progress
from flowlm.randomness import derive_rng
from flowlm_prep.similarity import Words, minhashes, overlap, shingles

# Overlapping questions share at least 0.4 of their 5-grams. The estimate errs by about 0.04.
_PERMUTATIONS, _LEAST_SIMILARITY = 128, 0.27
# Comparing all pairs in a larger bucket would be quadratic on templated text, so only neighbours are.
_SMALL_BUCKET = 8


class Components:
    """Union-find over the numbers below `count`. The smallest of a component names it."""

    def __init__(self, count: int) -> None:
        self._parent = array("q", range(count))

    def root(self, item: int) -> int:
        parent = self._parent
        while parent[item] != item:
            parent[item] = parent[parent[item]]
            item = parent[item]
        return item

    def join(self, first: int, second: int) -> None:
        low, high = sorted((self.root(first), self.root(second)))
        self._parent[high] = low

    def roots(self) -> np.ndarray:
        roots = np.array(self._parent)
        while (roots != (above := roots[roots])).any():
            roots = above
        return roots


def _bucket_pairs(keys: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    order = np.argsort(keys, kind="stable")
    ranked = keys[order]
    size = np.searchsorted(ranked, ranked, "right") - np.searchsorted(ranked, ranked, "left")
    for distance in range(1, _SMALL_BUCKET):
        is_pair = ranked[:-distance] == ranked[distance:]
        if distance > 1:
            is_pair &= size[distance:] <= _SMALL_BUCKET
        yield order[:-distance][is_pair], order[distance:][is_pair]


class SimilarQuestions:
    """Collects questions, numbered from 0, and finds those that overlap in time linear in their number."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._hashes = array("H")  # the low 16 bits of each are enough, and two make a band's key

    def extend(self, questions: Sequence[Words]) -> None:
        self._texts += map(" ".join, questions)
        hashes = minhashes([shingles(words, 5) for words in questions], _PERMUTATIONS)
        self._hashes.frombytes(np.array([each.digest() for each in hashes]).astype(np.uint16).tobytes())

    def join_overlapping(self, components: Components) -> None:
        hashes = np.asarray(self._hashes).reshape(-1, _PERMUTATIONS)
        compared: set[int] = set()
        for keys in progress(hashes.view(np.uint32).T, label="grouping", unit="band"):
            roots = components.roots()
            for left, right in _bucket_pairs(keys):
                pairs = np.stack([left, right], axis=1)[roots[left] != roots[right]]
                similarity = (hashes[pairs[:, 0]] == hashes[pairs[:, 1]]).mean(axis=1)
                for first, second in pairs[similarity >= _LEAST_SIMILARITY].tolist():
                    pair = first * len(hashes) + second
                    if pair not in compared and components.root(first) != components.root(second):
                        compared.add(pair)
                        if overlap(self._texts[first].split(), self._texts[second].split(), coverage=0.90):
                            components.join(first, second)


def find_groups(count: int, links: Iterable[tuple[int, int]], similar: SimilarQuestions | None) -> np.ndarray:
    """For each question, the first question of its group."""
    components = Components(count)
    for first, second in links:
        components.join(first, second)
    if similar is not None:
        similar.join_overlapping(components)
    return components.roots()


def choose_validation_groups(group_of_question: np.ndarray, fraction: float) -> np.ndarray:
    """Random whole groups, in the order drawn, that hold up to `fraction` of the questions."""
    groups, sizes = np.unique(group_of_question, return_counts=True)
    budget = max(1, round(fraction * len(group_of_question)))
    order = derive_rng("validation").permutation(len(groups))
    order = order[sizes[order] <= budget]
    chosen = groups[order[np.cumsum(sizes[order]) <= budget]]
    if len(chosen) in (0, len(groups)):
        raise FlowlmError(
            f"data.validation cannot take {fraction:.0%} of {len(group_of_question):,} questions that form "
            f"{len(groups):,} group(s) of near-duplicates; change that, or set data.group_similar=false"
        )
    return chosen
