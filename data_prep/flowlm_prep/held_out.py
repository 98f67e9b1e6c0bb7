"""What the training data must not contain."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class HeldOut:
    question: str
    solution: str | None = None  # the canonical program of a code task


@dataclass(frozen=True)
class Benchmark:
    """`identity` changes whenever the questions do; `load` is called only when shards are built."""

    name: str
    identity: str
    load: Callable[[], list[HeldOut]]
