"""Tiny random Qwen3 models with a byte tokenizer, for trying the pipeline without a download."""

from pathlib import Path

from filelock import FileLock

from flowlm.errors import FlowlmError, suggest
from flowlm.pretrained import Pretrained
from flowlm.randomness import derive_seed
from flowlm.storage import atomic_folder

_PREFIX = "synthetic:"
_SIZES = {"synthetic:qwen3-encoder": (32, 3), "synthetic:qwen3-teacher": (48, 4)}  # width, depth


def find_frozen(name: str, revision: str | None, cache_dir: Path) -> Pretrained:
    """As `Pretrained.find`, but a `synthetic:` model is made in the cache."""
    if not name.startswith(_PREFIX):
        return Pretrained.find(name, revision)
    if name not in _SIZES:
        raise FlowlmError(f"unknown model '{name}'; {suggest(name, _SIZES)}")
    folder = cache_dir / "models" / name.removeprefix(_PREFIX)
    if not folder.exists():
        with FileLock(cache_dir / "models" / ".lock"):
            if not folder.exists():
                with atomic_folder(folder) as draft:
                    _write_model(draft, name)
    return Pretrained.find(str(folder))


def _write_model(folder: Path, name: str) -> None:
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
    tokenizer.save_pretrained(folder)

    width, depth = _SIZES[name]
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=depth,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        initializer_range=0.1,
    )
    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(name))
        transformers.Qwen3Model(config).save_pretrained(folder)
