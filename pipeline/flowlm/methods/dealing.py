"""Giving rows their roles by position in the step, in place of a coin for each."""

import numpy as np


def every_nth(index: np.ndarray, share: float, phase: float) -> np.ndarray:
    """Evenly spaced picks. Over a uniform phase, each index is picked with probability `share`.

    Rows are already shuffled, so the expected loss is that of coin flips, while any run of rows gets
    nearly the same work and the compiler sees few shapes.
    """
    return np.floor((index + 1) * share + phase) > np.floor(index * share + phase)
