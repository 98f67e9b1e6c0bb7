"""The LangFlow authors' config.json and model.safetensors, under our names."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from flowlm.config import build
from flowlm.errors import FlowlmError, first_line
from flowlm.models.langflow import LangFlowShape
from flowlm.models.published import renamed

_RENAMES = {
    r"backbone\.vocab_embed\.embedding": "token_weights.embedding",
    r"backbone\.output_layer\.linear\.weight": "token_weights.out",
    r"backbone\.output_layer\.linear\.bias": "token_weights.out_bias",
    r"backbone\.output_layer\.adaLN_modulation": "out_modulation",
    r"backbone\.output_layer\.norm_final": "out_norm",
    r"backbone\.sigma_map\.mlp\.0": "noise_level.hidden",
    r"backbone\.sigma_map\.mlp\.2": "noise_level.out",
    r"backbone\.self_cond_proj": "self_cond",
    r"backbone\.(blocks\.\d+)\.adaLN_modulation": r"\1.modulation",
    r"backbone\.(blocks\.\d+)\.norm1": r"\1.attention_norm",
    r"backbone\.(blocks\.\d+)\.norm2": r"\1.mlp_norm",
    r"backbone\.(blocks\.\d+)\.attn_qkv": r"\1.qkv",
    r"backbone\.(blocks\.\d+)\.attn_out": r"\1.attention_out",
    r"backbone\.(blocks\.\d+)\.mlp": r"\1.mlp",
}
_SIZES = {
    "width": "hidden_size",
    "depth": "n_blocks",
    "heads": "n_heads",
    "condition_width": "cond_dim",
    "dropout": "dropout",
    "vocabulary": "vocab_size",
}
# The only values of these options that our network computes.
_FIXED = {
    "use_normalized_embedding": True,
    "embedding_norm_method": "layernorm",
    "use_bias": True,
    "gumbel_cutoff": 1e-5,
}


class PublishedLangFlow(NamedTuple):
    shape: LangFlowShape
    canvas: int
    self_conditioned: bool
    weights: dict[str, Tensor]  # a state dict of `LangFlowMethod`


def read_langflow_checkpoint(path: Path) -> PublishedLangFlow:
    """`path` is the safetensors file, or the folder that holds it."""
    file = path / "model.safetensors" if path.is_dir() else path
    try:
        config = json.loads(file.with_name("config.json").read_bytes())
        tensors = {name: tensor.float() for name, tensor in load_file(file).items()}
        shape = build(LangFlowShape, {ours: config[theirs] for ours, theirs in _SIZES.items()})
        canvas, self_conditioned = config["model_length"], config["self_conditioning"]
        gumbel = torch.stack(
            [tensors.pop(f"proposal.{name}").reshape(()) for name in ("loc", "scale", "entropy")]
        )
    except KeyError as error:
        raise FlowlmError(f"it is not a LangFlow checkpoint: it lacks {error}") from error
    except (OSError, ValueError, SafetensorError) as error:
        raise FlowlmError(f"it is not a LangFlow checkpoint: {first_line(error)}") from error
    for key, value in _FIXED.items():
        if config.get(key, value) != value:
            raise FlowlmError(f"its config.json has {key} = {config[key]!r}, and only {value!r} is supported")
    tensors.pop("backbone.rotary_emb.inv_freq", None)  # a constant
    if not self_conditioned:
        tensors.setdefault("backbone.self_cond_proj.weight", torch.zeros(shape.width, 2 * shape.width))
    weights = {f"network.{renamed(name, _RENAMES)}": tensor for name, tensor in tensors.items()}
    return PublishedLangFlow(shape, canvas, self_conditioned, {**weights, "network.gumbel.values": gumbel})
