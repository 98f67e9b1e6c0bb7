"""Replaying a network call as a CUDA graph, which spares small batches the cost of launching each kernel."""

from collections.abc import Callable

import torch
from torch import Tensor


class Graphed:
    """For a function of GPU tensors alone, with no randomness or gradient. Keeps one graph at a time."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._inputs: list[Tensor] = []

    def _capture(self, inputs: tuple[Tensor, ...]) -> None:
        # The last graph's memory is free only once its output is.
        self._inputs, self._output = [], torch.empty(0)
        self._graph = torch.cuda.CUDAGraph()
        held = [tensor.clone() for tensor in inputs]
        # Compilation and the libraries' own set-up must happen before the capture, on another stream.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(2):
                self._function(*held)
        torch.cuda.current_stream().wait_stream(stream)
        # Loader threads may be pinning memory meanwhile.
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._output = self._function(*held)
        self._inputs = held

    def __call__(self, *inputs: Tensor) -> Tensor:
        if [tensor.shape for tensor in inputs] != [tensor.shape for tensor in self._inputs]:
            self._capture(inputs)
        torch._foreach_copy_(self._inputs, list(inputs))
        self._graph.replay()
        return self._output.clone()
