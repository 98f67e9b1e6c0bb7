"""Feature rows as bytes. A record is a safetensors file of named blocks, each a matrix [n, width].

The compact codec stores a block as `centre + spread x step x (code - midpoint)`, with a centre and a
spread per channel and a step per position. docs/formats.md gives the bit layout.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from flowlm.devices import upload

Codec = Literal["compact", "bf16", "fp32"]

# A code's bits are stored as planes whose widths divide a byte, lowest bits first.
_PLANES = {4: (4,), 6: (4, 2), 8: (8,)}
_CHANNEL_GROUP = 4  # channels are padded to a multiple of this, so that every plane fills whole bytes
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "U8": torch.uint8}
# A tight bound is out of reach below 8 bits, and trying costs time.
_FEW_BITS_BOUND = 0.02


def _padded(width: int) -> int:
    return width + -width % _CHANNEL_GROUP


def _pack(codes: Tensor, bits: int) -> Tensor:
    codes = F.pad(codes, (0, -codes.shape[1] % _CHANNEL_GROUP))
    planes = []
    for plane in _PLANES[bits]:
        first, *rest = (codes & (2**plane - 1)).chunk(8 // plane, dim=1)
        planes.append(sum((part << (plane * i) for i, part in enumerate(rest, start=1)), first))
        codes = codes >> (plane % 8)
    return torch.cat(planes, dim=1)


def _unpack(packed: Tensor, width: int) -> tuple[Tensor, int]:
    bits = 8 * packed.shape[1] // _padded(width)
    if bits == 8:
        return packed[:, :width], bits
    planes = packed.split([_padded(width) * plane // 8 for plane in _PLANES[bits]], dim=1)
    codes = [
        torch.cat([(data >> shift) & (2**plane - 1) for shift in range(0, 8, plane)], dim=1)
        for plane, data in zip(_PLANES[bits], planes, strict=True)
    ]
    return (codes[0] if len(codes) == 1 else codes[0] | (codes[1] << _PLANES[bits][0]))[:, :width], bits


def _dequantize(codes: Tensor, bits: int, step: Tensor, spread: Tensor, centre: Tensor) -> Tensor:
    return codes.float().sub_((2**bits - 1) / 2).mul_(step[..., None]).mul_(spread).add_(centre)


def _plain(block: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    return {"values": block.to(dtype, copy=True).cpu()}


def _compact(blocks: list[Tensor], error_bound: float) -> list[dict[str, Tensor]]:
    """For each block, the fewest bits whose measured relative RMS error is under the bound; else bf16.

    The blocks are worked on together, since each look at an error waits for the device.
    """
    sizes = np.array([len(block) for block in blocks])
    is_open = sizes > 4  # the centre and spread cost as much as four positions
    encoded: dict[int, dict[str, Tensor]] = {}
    if is_open.any():
        values = pad_sequence(blocks, batch_first=True)  # [B, n, width]
        count = upload(sizes.clip(min=1)[:, None, None], values.device)
        is_real = torch.arange(values.shape[1], device=values.device)[:, None] < count
        centre = (values.sum(1, keepdim=True) / count).bfloat16()
        offsets = (values - centre).mul_(is_real)
        spread = (offsets.square().sum(1, keepdim=True) / count).sqrt_().clamp_(min=1e-20).bfloat16()
        scaled = offsets.div_(spread)
        largest = scaled.abs().amax(2).clamp_(min=1e-20)
        allowed = error_bound * torch.linalg.matrix_norm(values)
        for bits in _PLANES if error_bound >= _FEW_BITS_BOUND else [8]:
            step = largest / 2 ** (bits - 1)
            codes = (scaled / step[..., None]).add_(2 ** (bits - 1)).clamp_(0, 2**bits - 1).to(torch.uint8)
            errors = _dequantize(codes, bits, step, spread, centre).sub_(values).mul_(is_real)
            is_met = is_open & (torch.linalg.matrix_norm(errors) < allowed).cpu().numpy()
            if is_met.any():
                packed = _pack(codes.flatten(0, 1), bits).unflatten(0, codes.shape[:2])
                by_position = {"codes": packed.cpu(), "step": step.cpu()}
                by_channel = {"spread": spread.cpu(), "centre": centre.cpu()}
                for row in np.flatnonzero(is_met).tolist():
                    encoded[row] = {name: part[row, : sizes[row]] for name, part in by_position.items()}
                    encoded[row] |= {name: part[row, 0] for name, part in by_channel.items()}
            if not (is_open := is_open & ~is_met).any():
                break
    return [encoded.get(row) or _plain(block, torch.bfloat16) for row, block in enumerate(blocks)]


def encode_rows(
    rows: Sequence[Mapping[str, Tensor]], error_bounds: Mapping[str, float], codec: Codec
) -> list[bytes]:
    """A record for each row. All rows have the same blocks."""
    records: list[dict[str, Tensor]] = [{} for _ in rows]
    for name in rows[0]:
        blocks = [row[name] for row in rows]
        if codec == "compact":
            encoded = _compact(blocks, error_bounds[name])
        else:
            encoded = [
                _plain(block, torch.bfloat16 if codec == "bf16" else torch.float32) for block in blocks
            ]
        for record, parts in zip(records, encoded, strict=True):
            record |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    return [safetensors.torch.save(record) for record in records]


def encode(blocks: Mapping[str, Tensor], error_bounds: Mapping[str, float], codec: Codec) -> bytes:
    return encode_rows([blocks], error_bounds, codec)[0]


@dataclass
class _Group:
    """The blocks of a batch that share an encoding, joined so that the device decodes them at once."""

    parts: dict[str, Tensor]
    destination: Tensor  # [n], each position's row in the result
    block: Tensor  # [n], each position's block within the group

    def decode(self, width: int, device: torch.device) -> Tensor:
        parts = {name: tensor.to(device, non_blocking=True) for name, tensor in self.parts.items()}
        if "values" in parts:
            return parts["values"].view(-1, width).float()
        block = self.block.to(device, non_blocking=True)
        spread, centre = (
            parts[n].view(-1, width).float().index_select(0, block) for n in ("spread", "centre")
        )
        return _dequantize(
            *_unpack(parts["codes"].view(len(block), -1), width), parts["step"], spread, centre
        )


class StoredBlock(NamedTuple):
    encoding: tuple[str, int]  # the dtype and columns of its codes or values
    positions: int
    spans: dict[tuple[str, str], slice]  # in the record, by part and dtype


def stored_blocks(record: bytes, blocks: Sequence[str], sizes: Sequence[int] | None) -> Iterator[StoredBlock]:
    """From the header alone: safetensors' own reader needs the whole record, and copies every tensor."""
    data_start = 8 + int.from_bytes(record[:8], "little")
    header = json.loads(record[8:data_start])
    for number, block in enumerate(blocks):
        parts = ("values",) if f"{block}.values" in header else ("codes", "step", "spread", "centre")
        first = header[f"{block}.{parts[0]}"]
        stored, columns = first["shape"]
        if positions := stored if sizes is None else sizes[number]:
            if positions > stored:
                raise ValueError(f"its block '{block}' has {stored} positions, not {positions}")
            spans = {}
            for part in parts:
                entry = header[f"{block}.{part}"]
                start, end = entry["data_offsets"]
                size = end - start if part in ("spread", "centre") else (end - start) // stored * positions
                spans[part, entry["dtype"]] = slice(data_start + start, data_start + start + size)
            yield StoredBlock((first["dtype"], columns), positions, spans)


class PackedBatch:
    """Records still in their stored form, in pinned memory if bound for a GPU."""

    def __init__(
        self,
        records: Sequence[bytes],
        blocks: Sequence[str],
        width: int,
        device: torch.device,
        sizes: np.ndarray | None = None,
    ) -> None:
        """`sizes` [records, blocks] keeps only each block's first positions; later bytes may be absent."""
        self._width, self._device, self._positions = width, device, 0
        chunks: dict[tuple, dict[tuple[str, str], list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
        spans: dict[tuple, list[tuple[int, int]]] = defaultdict(list)
        for number, record in enumerate(records):
            data = np.frombuffer(record, np.uint8)
            for stored in stored_blocks(record, blocks, None if sizes is None else sizes[number].tolist()):
                spans[stored.encoding].append((self._positions, stored.positions))
                self._positions += stored.positions
                for part, span in stored.spans.items():
                    chunks[stored.encoding][part].append(data[span])
        self._groups = [self._join(chunks[encoding], *np.array(spans[encoding]).T) for encoding in spans]

    def _join(
        self, chunks: Mapping[tuple[str, str], list[np.ndarray]], starts: np.ndarray, sizes: np.ndarray
    ) -> _Group:
        def joined(arrays: list[np.ndarray], dtype: torch.dtype) -> Tensor:
            size = sum(array.nbytes for array in arrays)
            buffer = torch.empty(size, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
            np.concatenate([array.view(np.uint8) for array in arrays], out=buffer.numpy())
            return buffer.view(dtype)

        block = np.repeat(np.arange(len(sizes)), sizes)
        destination = np.arange(len(block)) + (starts - (np.cumsum(sizes) - sizes))[block]
        parts = {part: joined(arrays, _DTYPES[dtype]) for (part, dtype), arrays in chunks.items()}
        return _Group(parts, joined([destination], torch.int64), joined([block], torch.int64))

    def decode(self) -> Tensor:
        """fp32 [N, width] on the device: each record's blocks in order, record after record."""
        if len(self._groups) == 1:
            return self._groups[0].decode(self._width, self._device)
        result = torch.empty(self._positions, self._width, device=self._device)
        for group in self._groups:
            destination = group.destination.to(self._device, non_blocking=True)
            result.index_copy_(0, destination, group.decode(self._width, self._device))
        return result
