"""Randomness is derived from what it is for, never stored, so ranks and restarts cannot change it."""

import numpy as np
import xxhash


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed, such as `derive_seed(seed, "noise", step, position)`."""
    return xxhash.xxh3_64_intdigest("\0".join(map(str, key)).encode()) >> 1


def derive_rng(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*key))
