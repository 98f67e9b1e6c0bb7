"""The published ELF-REG's recorded numbers, as our objects. Every size comes from settings.json."""

import json
import os
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from flowlm.data.batches import Batch, Step
from flowlm.data.tokens import TokenRows, Vocabulary
from flowlm.diffusion.path import FlowPath
from flowlm.methods.alignment import RegConfig, RepaConfig
from flowlm.methods.elf import ElfMethod
from flowlm.methods.elf_draws import ElfDraws, ElfObjective
from flowlm.methods.features import EncoderFeature, TeacherFeature
from flowlm.models.elf import ElfNetwork, ElfShape, Latents
from flowlm.models.published import from_published
from flowlm.pretrained import Pretrained

ROOT = Path(os.environ.get("FLOWLM_GOLDEN", Path(__file__).parent / "golden"))
FOLDER = ROOT / "elf_reg"
SETTINGS = json.loads((FOLDER / "settings.json").read_text())
MODEL, DATA, OBJECTIVE = SETTINGS["model"], SETTINGS["data"], SETTINGS["objective"]
CPU = torch.device("cpu")
VOCABULARY = Vocabulary(MODEL["vocab_size"], DATA["eos_token_id"], DATA["special_token_ids"])


def tensors(name):
    return load_file(FOLDER / f"{name}.safetensors")


def assert_relative(actual, expected, limit, name=""):
    """The largest difference, over the golden tensor's largest value."""
    actual = torch.as_tensor(actual).detach().cpu()
    assert actual.shape == expected.shape, name
    assert (actual - expected).abs().max() <= limit * expected.abs().max(), name


def shape_of(model):
    return ElfShape(
        width=model["hidden_size"],
        depth=model["depth"],
        heads=model["num_heads"],
        mlp_ratio=model["mlp_ratio"],
        bottleneck=model["bottleneck_dim"],
        time_tokens=model["num_time_tokens"],
        guidance_tokens=model["num_self_cond_cfg_tokens"],
        mode_tokens=model["num_model_mode_tokens"],
        latent_width=model["latent_dim"],
        reg_width=model.get("teacher_dim"),
        vocabulary=model["vocab_size"],
    )


def objective_of(objective):
    path = FlowPath(
        noise_scale=objective["denoiser_noise_scale"],
        time_mean=objective["denoiser_p_mean"],
        time_std=objective["denoiser_p_std"],
        min_remaining=objective["t_eps"],
    )
    return ElfObjective(
        path=path,
        decoder_prob=objective["decoder_prob"],
        decoder_mean=objective["decoder_p_mean"],
        decoder_std=objective["decoder_p_std"],
        decoder_noise_scale=objective["decoder_noise_scale"],
        self_cond_prob=objective["self_cond_prob"],
        guidance_min=objective["self_cond_cfg_min"],
        guidance_max=objective["self_cond_cfg_max"],
    )


def method():
    repa = RepaConfig(
        enabled=True,
        weight=OBJECTIVE["repa_strength"],
        depth=MODEL["repa_depth"],
        teacher_layer=DATA["repa_teacher_layer"],
        projector_width=MODEL["repa_projector_dim"],
        projector_layers=MODEL["repa_projector_layers"],
    )
    reg = RegConfig(
        enabled=True, weight=OBJECTIVE["reg_loss_weight"], teacher_layer=DATA["reg_teacher_layer"]
    )
    built = ElfMethod(
        ElfNetwork(shape_of(MODEL), "fp32"), objective_of(OBJECTIVE), repa, reg, MODEL["teacher_dim"], 1
    )
    built.load_state_dict(from_published(tensors("weights")))
    return built


def features():
    encoder, teacher = (Pretrained(str(FOLDER / name)) for name in ("encoder", "teacher"))
    return {
        "encoder": EncoderFeature(encoder, DATA["encoder_layer"], 1.0, "fp32", CPU),
        "teacher": TeacherFeature(
            teacher, DATA["repa_teacher_layer"], DATA["reg_teacher_layer"], "fp32", CPU
        ),
    }


def rows_of(batch):
    sequences = [
        ids[:length].numpy() for ids, length in zip(batch["input_ids"], batch["total_len"], strict=True)
    ]
    return TokenRows.pad(sequences, batch["prompt_len"].numpy(), MODEL["max_length"], VOCABULARY)


def batch_of(rows, feature_values):
    everything = np.arange(len(rows))
    return Batch(Step(0, 0, everything, rows), everything, feature_values, CPU)


def draws_of(train):
    """The authors draw both kinds of noise for every row; a row uses only that of its kind."""
    is_decoder = train["draw.decoder_row"]
    text = torch.where(is_decoder[:, None, None], train["draw.decoder_noise"], train["draw.noise"])
    reg, reg_lambda = None, torch.ones(len(text))
    if "draw.reg_noise" in train:
        reg = torch.where(is_decoder[:, None], train["draw.reg_decoder_noise"], train["draw.reg_noise"])
        reg_lambda = train["draw.reg_decoder_lambda"]
    return ElfDraws(
        is_decoder.numpy(),
        (train["draw.self_cond"] & ~is_decoder).numpy(),
        train["draw.t"].double().numpy(),
        train["draw.w"].double().numpy(),
        torch.cat([train["draw.decoder_lambda"], reg_lambda[:, None]], dim=1).double().numpy(),
        Latents(text, reg),
    )
