"""The ELF authors' tensors under our names and layouts."""

import re

import torch
from torch import Tensor

_RENAMES = {
    r"self_cond_proj\.weight": "network.input.mix",
    r"self_cond_proj\.bias": "network.input.mix_bias",
    r"text_proj\.proj1\.weight": "network.input.narrow",
    r"text_proj\.proj2": "network.input.widen",
    r"reg_input_proj": "network.input.reg",
    r"t_embedder\.mlp_0": "network.conditioning.time.hidden",
    r"t_embedder\.mlp_2": "network.conditioning.time.out",
    r"self_cond_cfg_embedder\.mlp_0": "network.conditioning.guidance.hidden",
    r"self_cond_cfg_embedder\.mlp_2": "network.conditioning.guidance.out",
    r"t_emb_tokens": "network.conditioning.time_tokens",
    r"self_cond_cfg_tokens": "network.conditioning.guidance_tokens",
    r"mode_tokens": "network.conditioning.mode_tokens",
    r"(blocks\.\d+)\.norm1": r"network.\1.attention_norm",
    r"(blocks\.\d+)\.norm2": r"network.\1.mlp_norm",
    r"(blocks\.\d+)\.attn\.proj": r"network.\1.attention_out",
    r"(blocks\.\d+)\.attn": r"network.\1",
    r"(blocks\.\d+)\.mlp\.w12": r"network.\1.mlp.gate_and_up",
    r"(blocks\.\d+)\.mlp\.w3": r"network.\1.mlp.down",
    r"final_layer\.norm_final": "network.clean_head.norm",
    r"final_layer\.linear": "network.clean_head.linear",
    r"reg_output_proj": "network.clean_head.reg",
    r"proj_kernel": "network.token_head.hidden.weight",
    r"proj_bias": "network.token_head.hidden.bias",
    r"unembed_kernel": "network.token_head.out.weight",
    r"unembed_bias": "network.token_head.out.bias",
    r"repa_projector\.net": "repa.layers",
}


def _our_name(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        if match := re.match(pattern, name):
            return match.expand(replacement) + name[match.end() :]
    return name


def _pairs_to_halves(tensor: Tensor, head_width: int) -> Tensor:
    """Their RoPE pairs adjacent channels and ours a head's two halves, which vectorises.

    Reordering q and k alike leaves attention as it was.
    """
    return tensor.unflatten(0, (-1, head_width // 2, 2)).transpose(1, 2).flatten(0, 2)


def from_published(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert weights, or anything shaped like them, to a state dict of `ElfMethod`. Unknown names stay."""
    head_width = len(tensors["blocks.0.attn.q_norm.weight"])
    converted = {}
    for name, tensor in tensors.items():
        if name.endswith("_kernel"):
            tensor = tensor.T
        elif re.search(r"\.[qk]_norm\.", name):
            tensor = _pairs_to_halves(tensor, head_width)
        elif ".qkv." in name:
            q_and_k, v = tensor.tensor_split([2 * len(tensor) // 3])
            tensor = torch.cat([_pairs_to_halves(q_and_k, head_width), v])
        converted[_our_name(name)] = tensor.contiguous()
    return converted
