"""A pretrained language model, cut after the deepest layer that is read."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from flowlm.devices import Precision, autocast, round_linears_once
from flowlm.errors import FlowlmError, first_line

_VISIBLE_KEYS_ATTENTION = "flowlm_visible_keys"
# Lengths change with every batch, and cuDNN would build a plan for each.
_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _DeepestLayerReached(Exception):
    pass


def _attend_to_visible_keys(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Most of a canvas is tail, which no query sees: drop those keys instead of masking them."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    keys = options.pop("visible_keys", None)
    if keys is not None and mask is not None:
        k, v, mask = k[:, :, :keys], v[:, :, :keys], mask[..., :keys]
    return sdpa_attention_forward(module, q, k, v, mask, **options)


def additive_mask(sees: Tensor) -> Tensor:
    """[B, query, key] flags in the form that transformers passes to attention unchanged."""
    return torch.where(sees[:, None], 0.0, torch.finfo(torch.bfloat16).min)


def load_frozen(auto_class: str, folder: Path) -> Any:
    """In fp32, through the named class of transformers. Runs no code of the folder's, and no pickle."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, report = getattr(transformers, auto_class).from_pretrained(
            folder,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:
        raise FlowlmError(f"cannot load the model in {folder}: {first_line(error)}") from error
    if missing := sorted(report["missing_keys"]):
        # transformers would go on with random numbers in their place.
        raise FlowlmError(f"the model in {folder} lacks {len(missing)} tensors, such as {missing[0]}")
    return model.eval().requires_grad_(False)


class FrozenModel:
    """Layer k is the residual stream after k blocks, with no final norm."""

    def __init__(
        self, folder: Path, layers: Iterable[int], device: torch.device, precision: Precision
    ) -> None:
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.masking_utils import sdpa_mask

        self.device, self._precision, self._layers = device, precision, set(layers)
        model = load_frozen("AutoModel", folder)
        self._drops_hidden_keys = (
            model.config._attn_implementation == "sdpa" and model.is_backend_compatible()
        )
        if self._drops_hidden_keys:
            AttentionInterface.register(_VISIBLE_KEYS_ATTENTION, _attend_to_visible_keys)
            AttentionMaskInterface.register(_VISIBLE_KEYS_ATTENTION, sdpa_mask)
            model.set_attn_implementation(_VISIBLE_KEYS_ATTENTION)
        depth = model.config.get_text_config().num_hidden_layers
        self._blocks = next(m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == depth)
        del self._blocks[max(self._layers) :]
        round_linears_once(self._blocks, precision)
        self._model = model.to(device)
        # A config does not always say so, and a prompt's states must not depend on what follows it.
        first, other = (
            self(torch.tensor([[1, last]], device=device))[max(self._layers)][0, 0] for last in (2, 3)
        )
        if (first - other).norm() > 1e-3 * first.norm():
            raise FlowlmError(f"the model in {folder} attends both ways; use a causal one")

    @torch.no_grad()
    def __call__(
        self, ids: Tensor, is_key: Tensor | None = None, keys: int | None = None
    ) -> dict[int, Tensor]:
        """States [B, L, width] by layer. Attention is causal, and only to positions where `is_key` [B, L].

        `keys` promises that `is_key` is false from that position on. An `additive_mask` may stand for it.
        """
        states: dict[int, Tensor] = {}

        def record(layer: int, output: Any) -> None:
            states[layer] = (output[0] if isinstance(output, tuple) else output).float()
            if len(states) == len(self._layers):
                raise _DeepestLayerReached

        options = {"visible_keys": keys} if self._drops_hidden_keys else {}
        positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        with autocast(self.device, self._precision), suppress(_DeepestLayerReached), ExitStack() as hooks:
            hooks.enter_context(sdpa_kernel(_ANY_LENGTH))
            for layer in self._layers:
                hook = self._blocks[layer - 1].register_forward_hook(
                    lambda _, __, out, k=layer: record(k, out)
                )
                hooks.enter_context(hook)
            self._model(
                input_ids=ids, attention_mask=is_key, position_ids=positions, use_cache=False, **options
            )
        return states


class FrozenT5Encoder:
    """T5's bidirectional encoder, whole, with its final norm."""

    def __init__(self, folder: Path, device: torch.device, precision: Precision) -> None:
        self.device, self._precision = device, precision
        self._model = load_frozen("AutoModelForTextEncoding", folder).to(device)

    @torch.no_grad()
    def __call__(self, ids: Tensor, mask: Tensor) -> Tensor:
        """`mask` comes from `additive_mask`."""
        with autocast(self.device, self._precision):
            return self._model(input_ids=ids, attention_mask=mask).last_hidden_state.float()
