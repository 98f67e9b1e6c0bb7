"""Frozen encoders of several families, against plain calls to transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from flowlm.data.tokens import TokenRows, Vocabulary
from flowlm.errors import FlowlmError
from flowlm.methods.features import EncoderFeature, standardize
from flowlm.pretrained import Pretrained

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
GROUPED = {**SIZES, "intermediate_size": 48, "num_key_value_heads": 2, "initializer_range": 0.2}
CONFIGS = {
    "qwen3": lambda: transformers.Qwen3Config(**GROUPED, head_dim=8),
    "llama": lambda: transformers.LlamaConfig(**GROUPED),
    "gpt2": lambda: transformers.GPT2Config(**SIZES, initializer_range=0.2),
    "opt": lambda: transformers.OPTConfig(**SIZES, ffn_dim=48, word_embed_proj_dim=32, init_std=0.2),
    "t5": lambda: transformers.T5Config(
        vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4
    ),
}
VOCABULARY = Vocabulary(50, 2, [2])
SEQUENCES, PROMPT_LENGTHS, CANVAS = [[5, 6, 7, 8, 9, 2], [10, 11, 12, 13, 14, 15, 16, 17, 2]], [3, 5], 14
ROWS = TokenRows.pad(SEQUENCES, PROMPT_LENGTHS, CANVAS, VOCABULARY)


@pytest.fixture(scope="module", params=CONFIGS)
def encoder(request, tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp(request.param)
    model = transformers.AutoModel.from_config(CONFIGS[request.param]()).eval()
    model.save_pretrained(folder)
    feature = EncoderFeature(
        Pretrained(str(folder)), None if request.param == "t5" else 2, 0.2, "fp32", torch.device("cpu")
    )
    return model, feature


def latents(feature, rows):
    return feature(rows).unflatten(0, rows.ids.shape)


@torch.no_grad()
def test_a_prompt_s_latents_are_those_of_the_prompt_alone(encoder):
    model, feature = encoder
    for cached, sequence, length in zip(latents(feature, ROWS), SEQUENCES, PROMPT_LENGTHS, strict=True):
        ids = torch.tensor([sequence[:length]])
        if feature.layer is None:
            alone = model.encoder(ids).last_hidden_state / 0.2
        else:
            alone = standardize(model(ids, output_hidden_states=True).hidden_states[2])
        torch.testing.assert_close(cached[:length], alone[0], rtol=1e-4, atol=1e-4)


def test_the_tail_sees_the_content_and_not_itself(encoder):
    _, feature = encoder
    usual = latents(feature, ROWS)
    for position, changes_the_end in [(4, True), (11, False)]:
        ids = ROWS.ids.copy()
        ids[:, position] = 30
        assert (
            torch.allclose(latents(feature, replace(ROWS, ids=ids))[:, -1], usual[:, -1], atol=1e-4)
            != changes_the_end
        )


def test_label_drop_hides_the_prompt_from_that_row_alone(encoder):
    _, feature = encoder
    dropped = replace(ROWS, drops_prompt=np.array([True, False]))
    other_prompts = dropped.ids.copy()
    other_prompts[:, 0] = 30
    first, second = latents(feature, dropped), latents(feature, replace(dropped, ids=other_prompts))
    torch.testing.assert_close(first[0, 3:], second[0, 3:])
    torch.testing.assert_close(first[1], latents(feature, ROWS)[1], rtol=1e-4, atol=1e-4)


def test_missing_weights_are_not_replaced_by_random_ones(tmp_path):
    transformers.AutoModel.from_config(CONFIGS["qwen3"]()).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in weights.items() if "layers.0.mlp.up" not in name}
    save_file(kept, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(FlowlmError, match=r"layers\.0\.mlp\.up"):
        EncoderFeature(Pretrained(str(tmp_path)), 2, 0.2, "fp32")(ROWS)


def test_a_model_that_attends_both_ways_is_refused(tmp_path):
    transformers.BertModel(
        transformers.BertConfig(**SIZES, intermediate_size=8, initializer_range=0.2)
    ).save_pretrained(tmp_path)
    with pytest.raises(FlowlmError, match="attends both ways"):
        EncoderFeature(Pretrained(str(tmp_path)), 2, 0.2, "fp32")(ROWS)
