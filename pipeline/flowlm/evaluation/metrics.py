"""Accuracy and other figures over several samples per problem. `correct` is always [problems, seeds]."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import comb, log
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


def unigram_entropy(ids: Sequence[int]) -> float | None:
    """In nats, of the text's own token frequencies."""
    return sum(count * log(len(ids) / count) for count in Counter(ids).values()) / len(ids) if ids else None


def repetition_rate(ids: Sequence[int], n: int) -> float | None:
    """The share of the text's n-grams that occurred earlier in it."""
    grams = list(zip(*(ids[start:] for start in range(n)), strict=False))
    return 1 - len(set(grams)) / len(grams) if grams else None


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def spread_over_seeds(by_seed: Sequence[Mapping[str, float | None]]) -> dict[str, Any]:
    """Each metric's mean, sample standard deviation and values."""
    columns = {name: [metrics[name] for metrics in by_seed] for name in by_seed[0]}
    known = {name: [value for value in column if value is not None] for name, column in columns.items()}
    return {
        "metrics": {name: mean_of_known(column) for name, column in columns.items()},
        "metrics_sd": {name: stdev(values) if len(values) > 1 else None for name, values in known.items()},
        "metrics_by_seed": columns,
    }
