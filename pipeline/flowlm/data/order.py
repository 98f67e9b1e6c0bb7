"""Which rows a step trains on, and how ranks and micro-batches share them."""

import functools
import math

import numpy as np

from flowlm.randomness import derive_rng


@functools.lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, rows: int) -> np.ndarray:
    return derive_rng(seed, "order", epoch).permutation(rows)


def step_rows(seed: int, step: int, global_batch: int, rows: int) -> np.ndarray:
    """Epochs are whole shuffles laid end to end, so no row is dropped and any step is reached at once."""
    epochs, places = np.divmod(np.arange(step * global_batch, (step + 1) * global_batch), rows)
    return np.concatenate([_epoch_order(seed, int(e), rows)[places[epochs == e]] for e in np.unique(epochs)])


def micro_batch_count(global_batch: int, micro_batch: int, ranks: int) -> int:
    return math.ceil(global_batch / (micro_batch * ranks))


def rank_positions(global_batch: int, micro_batch: int, rank: int, ranks: int) -> list[np.ndarray]:
    """This rank's positions in the step, by micro-batch. Every rank gets as many; some may be empty."""
    pieces = micro_batch_count(global_batch, micro_batch, ranks) * ranks
    return np.array_split(np.arange(global_batch), pieces)[rank::ranks]


def rank_positions_by_tokens(canvases: np.ndarray, tokens: int, rank: int, ranks: int) -> list[np.ndarray]:
    """The same for rows sorted by canvas. Ranks get equal tokens, and a micro-batch has one canvas."""
    owners = (np.cumsum(canvases) - canvases / 2) * ranks // canvases.sum()
    starts = np.flatnonzero((np.diff(owners, prepend=-1) != 0) | (np.diff(canvases, prepend=0) != 0))
    shares: list[list[np.ndarray]] = [[] for _ in range(ranks)]
    for run in np.split(np.arange(len(canvases)), starts[1:]):
        shares[int(owners[run[0]])] += np.array_split(run, math.ceil(len(run) / (tokens // canvases[run[0]])))
    return shares[rank] + [np.arange(0)] * (max(map(len, shares)) - len(shares[rank]))
