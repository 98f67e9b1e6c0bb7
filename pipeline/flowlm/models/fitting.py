"""Putting weights into a network, and naming those that do not fit."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from flowlm.errors import FlowlmError

Network = TypeVar("Network", bound=nn.Module)

_NAMED = 8


def check_fit(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    wanted = {name: list(tensor.shape) for name, tensor in module.state_dict().items()}
    given = {name: list(tensor.shape) for name, tensor in weights.items()}
    faults = [f"{name} is missing" for name in wanted if name not in given]
    faults += [f"{name} has no place" for name in given if name not in wanted]
    faults += [
        f"{n} is {given[n]}, not {shape}" for n, shape in wanted.items() if given.get(n, shape) != shape
    ]
    if faults:
        more = f", and {len(faults) - _NAMED} more" if len(faults) > _NAMED else ""
        raise FlowlmError(f"the weights do not fit the model: {'; '.join(faults[:_NAMED])}{more}")


def with_weights(build: Callable[[], Network], weights: Mapping[str, Tensor]) -> Network:
    """A network for inference. Skips the random initialisation, which takes seconds at ELF-L's size."""
    with torch.device("meta"):
        network = build()
    check_fit(network, weights)
    network.load_state_dict(weights, assign=True)
    return network.requires_grad_(False).eval()
