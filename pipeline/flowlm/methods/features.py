"""What the frozen models contribute to a row. The cache and live training share this code."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from flowlm.config import Section
from flowlm.data.tokens import TokenRows
from flowlm.devices import Precision, local_device, upload
from flowlm.models.frozen import FrozenModel, FrozenT5Encoder, additive_mask
from flowlm.pretrained import Pretrained

CONTENT_ERROR, TAIL_ERROR = 0.01, 0.025  # bounds on the relative RMS error of stored features


class FrozenConfig(Section):
    model: str
    revision: str | None = None
    live: bool = False


class EncoderConfig(FrozenConfig):
    model: str = "Qwen/Qwen3-0.6B-Base"
    layer: PositiveInt | None = 20  # None: a T5 encoder's output
    latent_std: PositiveFloat = 0.2  # T5 only


class TeacherConfig(FrozenConfig):
    model: str = "Qwen/Qwen3-1.7B-Base"


def standardize(x: Tensor) -> Tensor:
    variance, mean = torch.var_mean(x, dim=-1, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + 1e-6)


def visibility(rows: TokenRows, device: torch.device) -> Tensor:
    """[B, query, key]: the prompt sees itself, and the rest see every valid token but a dropped prompt."""
    is_prompt, for_the_rest = (
        upload(rows.is_prompt, device),
        upload(rows.is_valid & ~rows.is_dropped_prompt, device),
    )
    return torch.where(is_prompt[:, :, None], is_prompt[:, None], for_the_rest[:, None])


@dataclass
class EncoderFeature:
    """The clean latents of the whole canvas."""

    BLOCKS: ClassVar[dict[str, float]] = {"content": CONTENT_ERROR, "tail": TAIL_ERROR}

    source: Pretrained
    layer: int | None
    latent_std: float
    precision: Precision
    device: torch.device | None = None

    @cached_property
    def _causal(self) -> FrozenModel:
        assert self.layer is not None
        folder = self.source.folder(weights=True)
        return FrozenModel(folder, [self.layer], self.device or local_device(), self.precision)

    @cached_property
    def _bidirectional(self) -> FrozenT5Encoder:
        return FrozenT5Encoder(
            self.source.folder(weights=True), self.device or local_device(), self.precision
        )

    def settings(self) -> dict[str, object]:
        return {"layer": self.layer} if self.layer else {"latent_std": self.latent_std}

    def block_sizes(self, rows: TokenRows) -> np.ndarray:
        content = np.minimum(rows.total_len, rows.canvas_len)
        return np.stack([content, rows.canvas_len - content], axis=1)

    def __call__(self, rows: TokenRows) -> Tensor:
        """[N, D], canvas after canvas. The tail sees the valid tokens and never itself."""
        device = (self._causal if self.layer else self._bidirectional).device
        rows = rows.cropped(max(rows.canvas_len.max(), rows.total_len.max()))
        ids = upload(rows.ids, device)
        if self.layer is None:
            latents = self._bidirectional(ids, additive_mask(visibility(rows, device))) / self.latent_std
        else:
            drops = rows.is_dropped_prompt.any()
            mask = additive_mask(visibility(rows, device).tril()) if drops else upload(rows.is_valid, device)
            latents = standardize(self._causal(ids, mask, int(rows.total_len.max()))[self.layer])
        latents, is_on_canvas = latents.flatten(0, 1), rows.is_on_canvas
        return latents if is_on_canvas.all() else latents[upload(np.flatnonzero(is_on_canvas), device)]


@dataclass(frozen=True)
class TeacherLayout:
    """A row's teacher vectors, in order: REG's target, REPA's target for REG, REPA's for the response."""

    has_repa: bool
    has_reg: bool

    def block_sizes(self, rows: TokenRows) -> np.ndarray:
        summary = np.full(len(rows), self.has_reg * (1 + self.has_repa))
        return np.stack([summary, rows.is_response_content.sum(1) * self.has_repa], axis=1)

    def is_reg_target(self, rows: TokenRows) -> np.ndarray:
        """One flag for each vector of the batch; the others are REPA's."""
        sizes = self.block_sizes(rows).sum(1)
        flags = np.zeros(sizes.sum(), dtype=bool)
        if self.has_reg:
            flags[np.cumsum(sizes) - sizes] = True
        return flags


@dataclass
class TeacherFeature:
    """REPA's and REG's targets, from one causal pass over the content tokens."""

    BLOCKS: ClassVar[dict[str, float]] = {"summary": CONTENT_ERROR, "response": CONTENT_ERROR}

    source: Pretrained
    repa_layer: int | None
    reg_layer: int | None
    precision: Precision
    device: torch.device | None = None
    repa_shift: int = 0

    @cached_property
    def _model(self) -> FrozenModel:
        layers = [layer for layer in (self.repa_layer, self.reg_layer) if layer]
        return FrozenModel(
            self.source.folder(weights=True), layers, self.device or local_device(), self.precision
        )

    def settings(self) -> dict[str, object]:
        return {"repa_layer": self.repa_layer, "reg_layer": self.reg_layer, "repa_shift": self.repa_shift}

    def block_sizes(self, rows: TokenRows) -> np.ndarray:
        return TeacherLayout(bool(self.repa_layer), bool(self.reg_layer)).block_sizes(rows)

    def __call__(self, rows: TokenRows) -> Tensor:
        """[N, T], in the order of `TeacherLayout`."""
        device = self._model.device
        lengths = rows.is_content.sum(1)
        # Special tokens are taken out and the rest closed up. Padding on the right needs no mask.
        closed_up = np.argsort(~rows.is_content, axis=1, kind="stable")[:, : lengths.max()]
        states = self._model(upload(np.take_along_axis(rows.ids, closed_up, axis=1), device))

        parts, keep = [], []
        if self.reg_layer:
            last = torch.arange(len(rows), device=device), upload(lengths - 1, device)
            for layer in filter(None, (self.reg_layer, self.repa_layer)):
                parts.append(standardize(states[layer][last])[:, None])
                keep.append(np.ones((len(rows), 1), dtype=bool))
        if self.repa_layer:
            earlier = (torch.arange(closed_up.shape[1], device=device) - self.repa_shift).clamp(min=0)
            parts.append(states[self.repa_layer][:, earlier])
            keep.append(np.take_along_axis(rows.is_response_content, closed_up, axis=1))
        return torch.cat(parts, dim=1).flatten(0, 1)[upload(np.flatnonzero(np.hstack(keep)), device)]
