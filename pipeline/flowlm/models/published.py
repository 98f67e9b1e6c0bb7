"""The ELF authors' tensors under our names and layouts."""

import math
import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flowlm.config import build
from flowlm.errors import FlowlmError, first_line
from flowlm.models.elf import ElfShape

_RENAMES = {
    r"self_cond_proj\.weight": "input.mix",
    r"self_cond_proj\.bias": "input.mix_bias",
    r"text_proj\.proj1\.weight": "input.narrow",
    r"text_proj\.proj2": "input.widen",
    r"reg_input_proj": "input.reg",
    r"t_embedder\.mlp_0": "conditioning.time.hidden",
    r"t_embedder\.mlp_2": "conditioning.time.out",
    r"self_cond_cfg_embedder\.mlp_0": "conditioning.guidance.hidden",
    r"self_cond_cfg_embedder\.mlp_2": "conditioning.guidance.out",
    r"t_emb_tokens": "conditioning.time_tokens",
    r"self_cond_cfg_tokens": "conditioning.guidance_tokens",
    r"mode_tokens": "conditioning.mode_tokens",
    r"(blocks\.\d+)\.norm1": r"\1.attention_norm",
    r"(blocks\.\d+)\.norm2": r"\1.mlp_norm",
    r"(blocks\.\d+)\.attn\.proj": r"\1.attention_out",
    r"(blocks\.\d+)\.attn": r"\1",
    r"(blocks\.\d+)\.mlp\.w12": r"\1.mlp.gate_and_up",
    r"(blocks\.\d+)\.mlp\.w3": r"\1.mlp.down",
    r"final_layer\.norm_final": "clean_head.norm",
    r"final_layer\.linear": "clean_head.linear",
    r"reg_output_proj": "clean_head.reg",
    r"proj_kernel": "token_head.hidden.weight",
    r"proj_bias": "token_head.hidden.bias",
    r"unembed_kernel": "token_head.out.weight",
    r"unembed_bias": "token_head.out.bias",
    r"repa_projector\.net": "repa.layers",
}


def renamed(name: str, renames: dict[str, str]) -> str:
    """By the first pattern that matches the start of the name."""
    for pattern, replacement in renames.items():
        if match := re.match(pattern, name):
            return match.expand(replacement) + name[match.end() :]
    return name


def _pairs_to_halves(tensor: Tensor, head_width: int) -> Tensor:
    """Their RoPE pairs adjacent channels and ours a head's two halves, which vectorises.

    Reordering q and k alike leaves attention as it was.
    """
    return tensor.unflatten(0, (-1, head_width // 2, 2)).transpose(1, 2).flatten(0, 2)


def from_published(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert weights, or anything shaped like them, to a state dict of `ElfMethod`."""
    head_width = len(tensors["blocks.0.attn.q_norm.weight"])
    converted = {}
    for name, tensor in tensors.items():
        ours = renamed(name, _RENAMES)
        if name.endswith("_kernel"):
            tensor = tensor.T
        elif re.search(r"\.[qk]_norm\.", name):
            tensor = _pairs_to_halves(tensor, head_width)
        elif ".qkv." in name:
            q_and_k, v = tensor.tensor_split([2 * len(tensor) // 3])
            tensor = torch.cat([_pairs_to_halves(q_and_k, head_width), v])
        converted["network." * (not ours.startswith("repa.")) + ours] = tensor.contiguous()
    return converted


def read_elf_checkpoint(path: Path, ema: float | None) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors under the authors' names, and which they are. By default, the EMA that they evaluate."""
    try:
        # weights_only refuses a pickle that names any code; mmap leaves the optimizer's state unread.
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise FlowlmError("it holds more than tensors and plain values, so it is not safe to open") from error
    except (OSError, RuntimeError) as error:
        raise FlowlmError(f"it is not a whole file written by torch.save ({first_line(error)})") from error
    if not (isinstance(checkpoint, dict) and isinstance(checkpoint.get("params"), dict)):
        raise FlowlmError("it is not an ELF checkpoint: it has no 'params'")
    emas = checkpoint.get("ema_params1") or {}
    # ELF-REG keeps several by decay; the original ELF keeps one, of decay 0.9999.
    is_nested = all(isinstance(value, dict) for value in emas.values())
    sets = {
        0.0: checkpoint["params"],
        **({float(d): t for d, t in emas.items()} if is_nested else {0.9999: emas}),
    }
    ema = max(sets) if ema is None else ema
    if ema not in sets:
        raise FlowlmError(f"it has no EMA {ema}; choose from {sorted(sets)}, where 0 is the raw weights")
    step = checkpoint.get("optimizer_step", checkpoint.get("step"))
    tensors = {name: torch.as_tensor(tensor, dtype=torch.float32) for name, tensor in sets[ema].items()}
    return tensors, {"step": None if step is None else int(step), "ema": ema}


def elf_shape_of(tensors: dict[str, Tensor]) -> ElfShape:
    """Their files hold no settings, but the tensors' shapes give every size."""
    try:
        latent_width, width = tensors["final_layer.linear.weight"].shape
        mlp_width = tensors["blocks.0.mlp.w3.weight"].shape[1]
        reg = tensors.get("reg_input_proj.weight")
        sizes = {
            "width": width,
            "depth": len({name.split(".")[1] for name in tensors if name.startswith("blocks.")}),
            "heads": width // len(tensors["blocks.0.attn.q_norm.weight"]),
            "mlp_ratio": 4.0 if mlp_width == 8 * width // 3 else (math.ceil(1.5 * mlp_width) + 0.25) / width,
            "bottleneck": len(tensors["text_proj.proj1.weight"]),
            "time_tokens": tensors["t_emb_tokens"].shape[1],
            "guidance_tokens": tensors["self_cond_cfg_tokens"].shape[1],
            "mode_tokens": tensors["mode_tokens"].shape[1],
            "latent_width": latent_width,
            "reg_width": None if reg is None else reg.shape[1],
            "vocabulary": len(tensors["unembed_bias"]),
        }
    except KeyError as error:
        raise FlowlmError(f"the weights do not fit the model: {error.args[0]} is missing") from error
    return build(ElfShape, sizes)
