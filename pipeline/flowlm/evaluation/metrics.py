"""Accuracy over several samples per problem. `correct` is always [problems, seeds]."""

from collections import Counter
from collections.abc import Sequence
from math import comb
from statistics import fmean, stdev
from typing import Any

Verdicts = Sequence[Sequence[bool]]


def pass_at_k(correct: Verdicts, k: int) -> float:
    """The unbiased estimate of the chance that at least one of k samples is right."""
    return fmean(1 - comb(len(row) - sum(row), k) / comb(len(row), k) for row in correct)


def pass_rates(correct: Verdicts) -> dict[str, Any]:
    """pass@1 with its spread over seeds, and pass@k for every k that the seeds allow."""
    by_seed = [fmean(column) for column in zip(*correct, strict=True)]
    return {
        "pass@1": sum(map(sum, correct)) / (len(correct) * len(by_seed)),
        "pass@1_sd": stdev(by_seed) if len(by_seed) > 1 else None,
        "pass@1_by_seed": by_seed,
        **{f"pass@{k}": pass_at_k(correct, k) for k in range(2, len(by_seed) + 1)},
    }


def majority_vote(answers: Sequence[Sequence[str | None]], correct: Verdicts) -> float:
    """How often a problem's commonest answer is right. Samples without an answer do not vote."""
    credits = []
    for row, verdicts in zip(answers, correct, strict=True):
        votes: Counter[str | None] = Counter(answer for answer in row if answer is not None)
        most = max(votes.values(), default=None)
        winners = [verdict for answer, verdict in zip(row, verdicts, strict=True) if votes[answer] == most]
        # A tie earns what a random choice would on average, so the order of seeds does not matter.
        credits.append(fmean(winners) if winners else 0.0)
    return fmean(credits)
