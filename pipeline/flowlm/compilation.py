"""Functions that the compiler fuses when a run asks for it, and that run eagerly otherwise."""

import functools
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import torch

from flowlm.errors import FlowlmError

P = ParamSpec("P")
R = TypeVar("R")

# One graph per row count and gradient mode. Past this limit torch would raise.
_MAX_GRAPHS = 128

# Process-wide, because autograd's own threads recompute checkpointed blocks.
_enabled = _varying_rows = False
_backend: str | Callable[..., Any] = "inductor"
_settled: list[Callable[..., Any]] = []


def fusable(*, dynamic: bool = False) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Static shapes are the default: the kernels then never depend on which shapes came earlier."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        fused = functools.cache(
            lambda backend: torch.compile(function, dynamic=dynamic, fullgraph=True, backend=backend)
        )

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if _enabled and _varying_rows:
                for tensor in (arg for arg in args if isinstance(arg, torch.Tensor) and arg.ndim):
                    torch._dynamo.maybe_mark_dynamic(tensor, 0)
            return (fused(_backend) if _enabled else function)(*args, **kwargs)

        return call

    return decorate


def settled_while_compiling(function: Callable[P, R]) -> Callable[P, R]:
    """The compiler calls this function of constants and keeps its result, where it would trace another."""
    _settled.append(function)  # marked later, since importing the compiler takes a second
    return function


def check_compiler(key: str) -> None:
    """torch.compile builds C++ for a CPU, and C launchers for a GPU's kernels."""
    variable, default = ("CC", "gcc") if torch.cuda.is_available() else ("CXX", "g++")
    compiler = os.environ.get(variable, default)
    if shutil.which(compiler) is None:
        raise FlowlmError(
            f"{key} needs a compiler and '{compiler}' is missing: install it or set {key}=false"
        )


@contextmanager
def compiled(
    enabled: bool, backend: str | Callable[..., Any] | None = None, *, varying_rows: bool = False
) -> Iterator[None]:
    """`backend` is torch.compile's; by default, that of the enclosing block.

    With `varying_rows`, one graph serves any number of rows.
    """
    global _enabled, _backend, _varying_rows
    if enabled:
        from torch._dynamo import config

        config.recompile_limit = max(config.recompile_limit, _MAX_GRAPHS)
        for function in _settled:
            torch.compiler.assume_constant_result(function)
    before = _enabled, _backend, _varying_rows
    _enabled, _backend, _varying_rows = enabled, backend or _backend, varying_rows
    try:
        yield
    finally:
        _enabled, _backend, _varying_rows = before
