"""Problem groups: questions that are near-duplicates of each other, or derived from one another."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from flowlm.errors import FlowlmError
from flowlm.progress import progress
from flowlm.randomness import derive_rng
from flowlm_prep.similarity import Words, minhashes, overlap, shingles

# Matching questions share at least 0.4 of their 5-grams, so they agree in ten of these bands on average.
_BANDS, _LEAST_AGREEING = 64, 3


class SimilarQuestions:
    """Collects questions, numbered from 0, and finds those that overlap in time linear in their number."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._bands: list[np.ndarray] = []

    def extend(self, questions: Sequence[Words]) -> None:
        self._texts += map(" ".join, questions)
        hashes = minhashes([shingles(words, 5) for words in questions], 2 * _BANDS)
        digests = np.array([each.digest() for each in hashes], dtype=np.uint32).reshape(-1, _BANDS, 2)
        self._bands.append(digests[..., 0] * np.uint32(0x9E3779B1) + digests[..., 1])

    def candidates(self) -> Iterator[list[int]]:
        """Neighbours within each MinHash bucket. All pairs would be quadratic on templated text."""
        bands = np.concatenate(self._bands)  # [questions, bands]
        self._bands = [bands]
        for band in progress(range(_BANDS), label="grouping", unit="band"):
            order = np.argsort(bands[:, band], kind="stable")
            ranked = bands[order, band]
            pairs = np.stack([order[:-1], order[1:]], axis=1)[ranked[:-1] == ranked[1:]]
            agreeing = (bands[pairs[:, 0]] == bands[pairs[:, 1]]).sum(axis=1)
            yield from pairs[agreeing >= _LEAST_AGREEING].tolist()

    def overlap(self, first: int, second: int) -> bool:
        return overlap(self._texts[first].split(), self._texts[second].split(), coverage=0.90)


def find_groups(count: int, links: Iterable[tuple[int, int]], similar: SimilarQuestions | None) -> np.ndarray:
    """For each question, the first question of its connected component."""
    parent = list(range(count))

    def root(question: int) -> int:
        while parent[question] != question:
            parent[question] = parent[parent[question]]
            question = parent[question]
        return question

    def join(first: int, second: int) -> None:
        low, high = sorted((root(first), root(second)))
        parent[high] = low

    for first, second in links:
        join(first, second)
    if similar is not None:
        compared = set()
        for first, second in similar.candidates():
            if root(first) != root(second) and (pair := first * count + second) not in compared:
                compared.add(pair)
                if similar.overlap(first, second):
                    join(first, second)
    return np.array([root(question) for question in range(count)], dtype=np.int64)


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
