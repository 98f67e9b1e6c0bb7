"""Tiny random Qwen3 models with a byte tokenizer, for trying the pipeline without a download."""

from typing import TYPE_CHECKING

from flowlm.errors import FlowlmError, suggest
from flowlm.randomness import derive_seed

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

PREFIX = "synthetic:"
_SIZES = {"synthetic:qwen3-encoder": (32, 3), "synthetic:qwen3-teacher": (48, 4)}  # width, depth


def is_tiny(name: str) -> bool:
    """Raises for a `synthetic:` name that there is no model of."""
    if name.startswith(PREFIX) and name not in _SIZES:
        raise FlowlmError(f"unknown model '{name}'; {suggest(name, _SIZES)}")
    return name in _SIZES


def tiny_tokenizer() -> "PreTrainedTokenizerBase":
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )


def tiny_model(name: str) -> "PreTrainedModel":
    """Without an output layer. The weights depend on the name alone."""
    import torch
    import transformers

    width, depth = _SIZES[name]
    config = transformers.Qwen3Config(
        vocab_size=len(tiny_tokenizer()),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=depth,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        initializer_range=0.1,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(name))
        return transformers.Qwen3Model(config)
