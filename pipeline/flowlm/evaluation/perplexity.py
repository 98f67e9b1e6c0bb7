"""The loss of each token of a text under an autoregressive model."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flowlm.devices import local_device
from flowlm.errors import FlowlmError
from flowlm.models.frozen import load_frozen
from flowlm.models.tiny import is_tiny, tiny_model
from flowlm.pretrained import Pretrained
from flowlm.progress import progress

_BATCH_TOKENS = {"cuda": 1 << 14, "cpu": 1 << 11}
_CHUNK_LOGITS = {"cuda": 1 << 27, "cpu": 1 << 24}


def _load(model: Pretrained) -> tuple[Any, Any]:
    """The body and the output layer, apart, so that logits can be made a few at a time."""
    whole = load_frozen("AutoModelForCausalLM", model.folder(weights=True))
    body, head, probe = whole.base_model, whole.get_output_embeddings(), torch.arange(8)[None]
    with torch.no_grad():
        logits, of_prefix = whole(probe).logits[:, :4], head(body(probe[:, :4]).last_hidden_state)
    if not torch.allclose(logits, of_prefix, atol=1e-2):
        raise FlowlmError(
            f"'{model.name}' cannot be the scorer: it sees later tokens, or its logits are not a linear "
            "map of its last state"
        )
    return body, head


def _batches(lengths: Sequence[int], tokens: int) -> Iterator[list[int]]:
    """Indices of similar length, so that little is padding. The longest go first, to fail early."""
    order = sorted((i for i, length in enumerate(lengths) if length > 1), key=lambda i: -lengths[i])
    start = 0
    while start < len(order):
        size = max(1, tokens // lengths[order[start]])
        yield order[start : start + size]
        start += size


class Scorer:
    """In fp32. The model is loaded on first use, and freed with this object."""

    def __init__(self, model: Pretrained) -> None:
        self._model, self._device = model, local_device()

    @cached_property
    def _parts(self) -> tuple[Any, Any]:
        if is_tiny(self._model.name):
            body: Any = tiny_model(self._model.name).eval().to(self._device)
            return body, partial(F.linear, weight=body.embed_tokens.weight)
        body, head = _load(self._model)
        return body.to(self._device), head.to(self._device)

    def token_losses(self, texts: Sequence[np.ndarray], label: str) -> list[np.ndarray]:
        """For each run of ids, the negative log-likelihood in nats of every token after the first."""
        losses = [np.zeros(0, np.float32)] * len(texts)
        batches = list(_batches(list(map(len, texts)), _BATCH_TOKENS[self._device.type]))
        if not batches:
            return losses
        with progress(label=label, unit="text", total=sum(map(len, batches))) as bar:
            for batch in batches:
                for index, loss in zip(batch, self._batch_losses([texts[i] for i in batch]), strict=True):
                    losses[index] = loss.numpy()
                bar.update(len(batch))
        return losses

    @torch.no_grad()
    def _batch_losses(self, texts: list[np.ndarray]) -> tuple[Tensor, ...]:
        body, head = self._parts
        rows = [torch.tensor(text, dtype=torch.int64) for text in texts]
        # Attention is causal, so padding on the right needs no mask.
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(self._device)
        counts = [len(text) - 1 for text in texts]
        is_scored = (torch.arange(ids.shape[1] - 1) < torch.tensor(counts)[:, None]).to(self._device)
        states = body(ids[:, :-1], use_cache=False).last_hidden_state[is_scored]
        chunk = _CHUNK_LOGITS[self._device.type] // body.get_input_embeddings().num_embeddings
        chunks = zip(states.split(chunk), ids[:, 1:][is_scored].split(chunk), strict=True)
        losses = [F.cross_entropy(head(state), targets, reduction="none") for state, targets in chunks]
        return torch.cat(losses).cpu().split(counts)
