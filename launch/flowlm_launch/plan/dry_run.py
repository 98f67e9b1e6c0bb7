"""A micro-batch's forward and backward on tensors that have shapes and no values."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from flowlm.data.batches import Batch, Step
from flowlm.data.order import step_rows
from flowlm.methods.interface import objective
from flowlm_launch.experiment import Experiment
from flowlm_prep.cache_checks import width_of


def training_step(experiment: Experiment, number: int, rows: int) -> Step:
    tokens, seed = experiment.tokens.splits["train"], experiment.recipe.seed
    row_ids = step_rows(seed, number, rows, len(tokens))
    return Step(seed, number, row_ids, tokens.read(row_ids))


@contextmanager
def dry_run(experiment: Experiment) -> Iterator[Callable[[int], None]]:
    """Yield a function that goes through a micro-batch of so many rows."""
    features = {name: (f, width_of(f.source)) for name, f in experiment.features().items()}
    with FakeTensorMode(allow_non_fake_inputs=True):
        method = experiment.method(1)
        for parameter in method.parameters():
            parameter.grad = torch.zeros_like(parameter)

        def run(rows: int) -> None:
            step = training_step(experiment, 0, rows)
            values = {
                name: torch.empty(int(feature.block_sizes(step.rows).sum()), width)
                for name, (feature, width) in features.items()
            }
            batch = Batch(step, np.arange(rows), values, torch.device("cpu"))
            objective(method(batch, method.draw(batch)), method.terms(step)).backward()

        yield run


class PeakBytes(TorchDispatchMode):
    """The most memory that tensors made inside the block hold at once."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._held = 0
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def _add(self, size: int) -> None:
        self._held += size
        self.peak = max(self.peak, self._held)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._known.update(x.untyped_storage() for x in args if isinstance(x, torch.Tensor))
        result = operation(*args, **(kwargs or {}))
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, torch.Tensor) and (storage := x.untyped_storage()) not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result


def activation_bytes(experiment: Experiment) -> Callable[[int], float]:
    """By micro-batch, without the compiler, which needs less. A line through two sizes."""
    peaks = []
    with dry_run(experiment) as run:
        for rows in (10, 20):
            with PeakBytes() as memory:
                run(rows)
            peaks.append(memory.peak)
    return lambda rows: peaks[0] + (peaks[1] - peaks[0]) * (rows - 10) / 10
