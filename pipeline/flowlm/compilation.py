"""Functions that the compiler fuses when a run asks for it, and that run eagerly otherwise."""

import functools
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import torch

from flowlm.errors import FlowlmError

P = ParamSpec("P")
R = TypeVar("R")

# One graph per row count and gradient mode. Past this limit torch would raise.
_MAX_GRAPHS = 128

# Process-wide, because autograd's own threads recompute checkpointed blocks.
_enabled = False


def fusable(*, dynamic: bool = False) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Static shapes are the default: the kernels then never depend on which shapes came earlier."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        fused = functools.cache(lambda: torch.compile(function, dynamic=dynamic, fullgraph=True))

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return (fused() if _enabled else function)(*args, **kwargs)

        return call

    return decorate


def check_compiler(key: str) -> None:
    """torch.compile builds C++ for a CPU, and C launchers for a GPU's kernels."""
    variable, default = ("CC", "gcc") if torch.cuda.is_available() else ("CXX", "g++")
    compiler = os.environ.get(variable, default)
    if shutil.which(compiler) is None:
        raise FlowlmError(
            f"{key} needs a compiler and '{compiler}' is missing: install it or set {key}=false"
        )


@contextmanager
def compiled(enabled: bool) -> Iterator[None]:
    global _enabled
    if enabled:
        from torch._dynamo import config

        config.recompile_limit = max(config.recompile_limit, _MAX_GRAPHS)
    before, _enabled = _enabled, enabled
    try:
        yield
    finally:
        _enabled = before
