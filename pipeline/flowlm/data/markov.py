"""Letters from a Markov chain whose entropy is known exactly: the corpus `synthetic:markov`."""

import numpy as np

from flowlm.errors import FlowlmError
from flowlm.randomness import derive_rng

LETTERS, LENGTH = "abcdefgh", 14
# From any letter, the chances of moving 0, 1, 2, ... places on in LETTERS. The first letter is uniform.
MOVES = (0.0, 0.6, 0.25, 0.0, 0.0, 0.15, 0.0, 0.0)
_ROWS = {"train": 100_000, "test": 4_096}


def markov_entropy() -> float:
    """Of one document, in nats."""
    return float(np.log(len(LETTERS)) - (LENGTH - 1) * sum(p * np.log(p) for p in MOVES if p))


def markov_rows(split: str) -> list[dict[str, str]]:
    if split not in _ROWS:
        raise FlowlmError(f"synthetic:markov has the splits 'train' and 'test', not '{split}'")
    rng = derive_rng("markov", split)
    moves = rng.choice(len(LETTERS), (_ROWS[split], LENGTH), p=MOVES)
    moves[:, 0] = rng.integers(len(LETTERS), size=len(moves))
    letters = np.array(list(LETTERS))[moves.cumsum(1) % len(LETTERS)]
    return [{"text": text} for text in letters.view(f"U{LENGTH}")[:, 0].tolist()]
