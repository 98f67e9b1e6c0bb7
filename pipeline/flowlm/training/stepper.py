"""Optimizer steps and validation passes: rows in, loss figures out."""

import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from flowlm.data.batches import Batch, Loader, Step
from flowlm.data.order import step_rows
from flowlm.data.tokens import TokenSplit
from flowlm.devices import upload
from flowlm.methods.interface import Method, Term
from flowlm.randomness import derive_seed
from flowlm.training.engine import Engine


@dataclass(frozen=True)
class Split:
    tokens: TokenSplit
    loader: Loader

    def in_micro_batches(self, rows: int) -> "Split":
        return Split(self.tokens, replace(self.loader, micro_batch=rows))

    def alone(self, micro_batch: int) -> "Split":
        """As if this rank were the only one."""
        return Split(self.tokens, replace(self.loader, micro_batch=micro_batch, rank=0, ranks=1))

    def training_batches(
        self, method: Method, seed: int, numbers: range, global_batch: int
    ) -> Generator[Batch, None, None]:
        row_ids = ((number, step_rows(seed, number, global_batch, len(self.tokens))) for number in numbers)
        steps = (Step(seed, number, ids, self.tokens.read(ids)) for number, ids in row_ids)
        return self.loader.batches(map(method.augment, steps))


@dataclass(frozen=True)
class StepResult:
    losses: dict[str, float]
    gradient_norm: float  # NaN if the step was skipped
    flops: float
    data_wait_seconds: float
    stop: bool  # some rank was asked to


def _losses(sums: Mapping[str, float], terms: Mapping[str, Term]) -> dict[str, float]:
    means = {f"loss_{name}": sums[name] / term.items for name, term in terms.items() if term.items}
    return {"loss": sum(sums[name] * term.scale for name, term in terms.items()), **means}


def take_step(
    engine: Engine, batches: Iterator[Batch], lr: float, wants_stop: Callable[[], bool]
) -> StepResult:
    engine.optimizer.lr = lr
    sums: list[Tensor] = []
    waited, is_last = 0.0, False
    while not is_last:
        started = time.perf_counter()
        batch = next(batches)
        waited += time.perf_counter() - started
        if sums:
            engine.advance()
        else:
            terms, flops = engine.method.terms(batch.step), engine.method.flops(batch.step)
        sums.append(engine.backward(batch, terms))
        is_last = batch.is_last

    # The host waits here, where DeepSpeed would for the norm; the update then overlaps the next step's work.
    stop_vote = upload(np.array([wants_stop()], dtype=np.float32), batch.device)
    shared = torch.cat([torch.stack(sums).sum(0), stop_vote])
    dist.all_reduce(shared)
    *totals, stop_votes = shared.tolist()
    engine.advance()
    losses = _losses(dict(zip(terms, totals, strict=True)), terms)
    return StepResult(losses, engine.gradient_norm, flops, waited, stop_votes > 0)


@torch.no_grad()
def validation_losses(engine: Engine, split: Split, seed: int) -> dict[str, float]:
    """Every validation row once, as one step, with the same noise each time."""
    row_ids = np.arange(len(split.tokens))
    engine.method.eval()
    whole = engine.method.augment(
        Step(derive_seed(seed, "validation"), 0, row_ids, split.tokens.read(row_ids))
    )
    terms = engine.method.terms(whole)
    with closing(split.loader.batches([whole])) as batches:
        sums = [torch.stack([sums[name] for name in terms]) for sums in map(engine.sums, batches)]
    engine.method.train()
    totals = torch.stack(sums).sum(0)
    dist.all_reduce(totals)
    losses = _losses(dict(zip(terms, totals.tolist(), strict=True)), terms)
    return {f"validation_{name}": value for name, value in losses.items()}
