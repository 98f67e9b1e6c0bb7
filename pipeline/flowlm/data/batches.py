"""Micro-batches, read ahead of the device by background threads."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from flowlm.data.order import rank_positions, rank_positions_by_tokens
from flowlm.data.tokens import TokenRows
from flowlm.devices import adopt_device


class FeatureSource(Protocol):
    def fetch(self, row_ids: np.ndarray, rows: TokenRows, device: torch.device) -> Callable[[], Tensor]:
        """Do the host's share of the work now, and return the device's, which gives fp32 [N, width]."""


@dataclass(frozen=True)
class LiveFeature:
    extract: Callable[[TokenRows], Tensor]

    def fetch(self, row_ids: np.ndarray, rows: TokenRows, device: torch.device) -> Callable[[], Tensor]:
        return lambda: self.extract(rows)


@dataclass(frozen=True)
class Step:
    """One optimizer step, as every rank sees it."""

    seed: int
    number: int  # from 0
    row_ids: np.ndarray
    rows: TokenRows


@dataclass(frozen=True)
class Batch:
    step: Step
    positions: np.ndarray  # in the step
    features: Mapping[str, Tensor]
    device: torch.device
    is_filler: bool = False  # a borrowed row that keeps this rank in step with the others; it must not count
    is_last: bool = True  # of its step

    @property
    def rows(self) -> TokenRows:
        """Cropped to their canvas, which is the same for all."""
        rows = self.step.rows[self.positions]
        return rows.cropped(rows.canvas_len[0])


@dataclass(frozen=True)
class Loader:
    sources: Mapping[str, FeatureSource]
    micro_batch: int
    rank: int
    ranks: int
    device: torch.device
    workers: int

    def _fetch(self, step: Step, positions: np.ndarray, is_last: bool) -> Callable[[], Batch]:
        is_filler = len(positions) == 0
        positions = np.zeros(1, dtype=np.int64) if is_filler else positions
        row_ids, rows = step.row_ids[positions], step.rows[positions]
        fetched = {name: source.fetch(row_ids, rows, self.device) for name, source in self.sources.items()}
        return lambda: Batch(
            step, positions, {n: f() for n, f in fetched.items()}, self.device, is_filler, is_last
        )

    def _shares(self, rows: TokenRows) -> Iterator[tuple[np.ndarray, bool]]:
        if rows.canvases is None:
            shares = rank_positions(len(rows), self.micro_batch, self.rank, self.ranks)
        else:
            tokens = self.micro_batch * rows.ids.shape[1]
            shares = rank_positions_by_tokens(rows.canvases, tokens, self.rank, self.ranks)
        return ((positions, number == len(shares)) for number, positions in enumerate(shares, start=1))

    def batches(self, steps: Iterable[Step]) -> Generator[Batch, None, None]:
        """This rank's micro-batches of each step, in order."""
        pool = ThreadPoolExecutor(self.workers, "loader", adopt_device, (self.device,))
        jobs: Iterator[Future[Callable[[], Batch]]] = (
            pool.submit(self._fetch, step, *share) for step in steps for share in self._shares(step.rows)
        )
        try:
            ahead = collections.deque(itertools.islice(jobs, self.workers + 1))
            while ahead:
                finish = ahead.popleft().result()
                ahead.extend(itertools.islice(jobs, 1))
                yield finish()
        finally:
            pool.shutdown(cancel_futures=True)
