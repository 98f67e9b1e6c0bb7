"""Random rows, features and frozen models with the true shapes of ELF-REG on GSM8K."""

from pathlib import Path

import numpy as np
import torch
import transformers

from flowlm.data.codecs import encode
from flowlm.data.shards import ShardLayout, ShardSet
from flowlm.data.tokens import TokenSet, TokenSplit, TokenWriter, Vocabulary
from flowlm.devices import Precision
from flowlm.methods.elf import ElfMethod
from flowlm.methods.features import EncoderFeature, TeacherFeature, standardize
from flowlm.models.elf import ElfNetwork, ElfShape
from flowlm_launch.recipe import Recipe

VOCABULARY = Vocabulary(151_669, 151_645, [151_643, 151_645])
PROMPT_TOKENS, RESPONSE_TOKENS, CANVAS = 62, 170, 1024
WIDTHS = {"encoder": 1024, "teacher": 2048}
_MLP_WIDTHS = {"encoder": 3072, "teacher": 6144}
_TAIL_SPREAD = 0.15  # of a tail around its mean, as measured on SmolLM2


def random_tokens(folder: Path, rows: int) -> TokenSplit:
    ids = np.random.default_rng(0).integers(
        0, min(VOCABULARY.special_ids), (rows, PROMPT_TOKENS + RESPONSE_TOKENS)
    )
    ids[:, -1] = VOCABULARY.eos_id
    folder.mkdir(parents=True)
    writer = TokenWriter(folder, CANVAS, VOCABULARY)
    writer.add("train", ids.flatten(), np.full(rows, PROMPT_TOKENS), np.full(rows, ids.shape[1]))
    writer.finish({})
    return TokenSet(folder).splits["train"]


def random_features(folder: Path, rows: int) -> dict[str, ShardSet]:
    """Compact shards in which every row is the same record."""
    latent, teacher, valid = WIDTHS["encoder"], WIDTHS["teacher"], PROMPT_TOKENS + RESPONSE_TOKENS
    tail = torch.randn(latent) + _TAIL_SPREAD * torch.randn(CANVAS - valid, latent)
    blocks = {
        "encoder": {"content": torch.randn(valid, latent), "tail": standardize(tail)},
        "teacher": {
            "summary": torch.randn(2, teacher),
            "response": torch.randn(RESPONSE_TOKENS - 1, teacher),
        },
    }
    sets = {}
    for role, bounds in (("encoder", EncoderFeature.BLOCKS), ("teacher", TeacherFeature.BLOCKS)):
        record = encode(blocks[role], bounds, "compact")
        sets[role] = ShardSet(
            folder / role, ShardLayout(rows, 2048, WIDTHS[role], list(bounds), "compact", {})
        )
        sets[role].create()
        for shard in range(len(sets[role])):
            with sets[role].writer(shard) as write:
                for row_id in sets[role].row_ids(shard).tolist():
                    write(row_id, record)
    return sets


def random_qwen3(folder: Path, role: str, layers: int) -> Path:
    """Qwen3-0.6B for the encoder or Qwen3-1.7B for the teacher, with `layers` of its 28 blocks."""
    config = transformers.Qwen3Config(
        vocab_size=151_936,
        hidden_size=WIDTHS[role],
        intermediate_size=_MLP_WIDTHS[role],
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
    )
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    pool = (0.02 * torch.randn(1 << 20)).bfloat16()  # drawing billions of numbers would take a minute
    for parameter in model.to_empty(device="cpu").parameters():
        values = pool.repeat(parameter.numel() // len(pool) + 1)[: parameter.numel()]
        parameter.data = values.view_as(parameter) if parameter.ndim > 1 else torch.ones_like(parameter)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder / role)
    return folder / role


def student(recipe: Recipe, precision: Precision) -> ElfMethod:
    shape = ElfShape(
        **recipe.model.model_dump(),
        latent_width=WIDTHS["encoder"],
        reg_width=WIDTHS["teacher"],
        vocabulary=VOCABULARY.size,
    )
    method = ElfMethod(
        ElfNetwork(shape, precision), recipe.objective, recipe.repa, recipe.reg, WIDTHS["teacher"], 1
    )
    # It starts at zero, which would send no gradient into the blocks.
    torch.nn.init.normal_(method.network.clean_head.linear.weight, std=0.02)
    return method
