"""Continuous diffusion language models. `flowlm.load(folder).generate(prompts)` is the way in."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from flowlm.errors import FlowlmError

if TYPE_CHECKING:
    import torch

    from flowlm.methods.generator import Generator

__all__ = ["FlowlmError", "load"]


def load(
    model: str | Path,
    *,
    revision: str | None = None,
    device: "str | torch.device | None" = None,
    precision: Literal["auto", "bf16", "fp32"] = "auto",
    compile: bool = False,
) -> "Generator":
    """Open an exported folder or a Hub id, on a GPU if there is one.

    `compile` pays off over many prompts, and needs a compiler.
    """
    from flowlm.model_folder import find_model, open_generator

    return open_generator(find_model(model, revision), device=device, precision=precision, compile=compile)
