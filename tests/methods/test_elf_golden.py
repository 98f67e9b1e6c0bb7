"""The original ELF: label drop, unconditional rows, CFG and the SDE sampler."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import elf_reg_golden as golden
from elf_reg_golden import CPU, assert_relative
from flowlm.data.tokens import TokenRows
from flowlm.diffusion.samplers import Prompts
from flowlm.methods.alignment import RegConfig, RepaConfig
from flowlm.methods.elf import ElfMethod
from flowlm.methods.elf_sampling import ElfSampler, SamplerConfig
from flowlm.methods.features import visibility
from flowlm.methods.interface import objective
from flowlm.models.elf import ElfNetwork, Latents
from flowlm.models.published import elf_shape_of, from_published, read_elf_checkpoint

pytestmark = pytest.mark.golden

FOLDER = golden.ROOT / "elf"
SETTINGS = json.loads((FOLDER / "settings.json").read_text())


def tensors(name):
    return load_file(FOLDER / f"{name}.safetensors")


def method_for(task):
    settings = SETTINGS[f"objective_{task}"]
    own = {"label_drop_prob": settings["label_drop_prob"], "score_tail": settings["pad_token"] == "eos"}
    network = ElfNetwork(golden.shape_of(SETTINGS["model"]), "fp32")
    method = ElfMethod(
        network, golden.objective_of(settings).model_copy(update=own), RepaConfig(), RegConfig(), None, 1
    )
    method.load_state_dict(from_published(tensors("weights")))
    return method


@pytest.mark.parametrize("mode", ["denoise", "decode"])
def test_forward(mode):
    data, network, decoding = tensors("forward"), method_for("cond").network, mode == "decode"
    t = torch.ones_like(data["t"]) if decoding else data["t"]
    self_cond = Latents(data["self_cond"] * (not decoding), None)
    hidden = network(Latents(data["z"], None), self_cond, t, data["w"], torch.full_like(t, decoding))
    assert_relative(network.predict(hidden).text, data[f"{mode}.x_pred"], 2e-5)
    if decoding:
        head = network.token_head
        assert_relative(head.out(head.features(hidden.last.text)), data["decode.logits"], 2e-5)


@pytest.mark.parametrize("task", ["cond", "uncond"])
def test_losses_and_gradients(task):
    train, method = tensors(f"train_{task}"), method_for(task)
    lengths = (train[f"{name}_mask"].sum(1).numpy() for name in ("prompt", "valid"))
    rows = TokenRows(train["input_ids"].numpy(), *lengths, train["valid_mask"].numpy())
    rows = replace(rows, drops_prompt=train["draw.label_drop"].numpy())
    assert np.array_equal(visibility(rows, CPU), train["encoder_visibility"])

    batch = golden.batch_of(rows, {"encoder": train["latents"].flatten(0, 1)})
    sums = method(batch, golden.draws_of(train))
    scored, is_decoder = train["loss_mask"], train["draw.decoder_row"]
    assert_relative(sums["ce"] / scored[is_decoder].sum(), train["loss.ce_mean"], 2e-5)
    assert_relative(sums["flow"] / scored[~is_decoder].sum(), train["loss.l2_mean"], 2e-5)
    total = objective(sums, method.terms(batch.step))
    assert_relative(total, train["loss.total"], 2e-5)
    total.backward()
    assert_relative(
        torch.cat([p.grad.flatten() for p in method.parameters()]).norm(), train["grad_norm"], 2e-5
    )
    if task == "cond":
        expected = from_published(tensors("grads_cond"))
        for name, parameter in method.named_parameters():
            assert_relative(parameter.grad, expected[name], 2e-4, name)


@pytest.mark.parametrize("name", SETTINGS["samplers"])
@torch.no_grad()
def test_sampler(name):
    data, settings, method = tensors(f"sampler_{name}"), SETTINGS["samplers"][name], method_for("cond")
    config = SamplerConfig(
        nfe=settings["steps"] + 1,
        guidance=settings["w"],
        early_stop=False,
        cfg=settings["cfg"],
        sde_gamma=settings["gamma"],
    )
    noises = [data["noise"], *data.get("fresh_noise", [])]
    sampler = ElfSampler(method.network, method.objective.path, SETTINGS["model"]["max_length"])
    prompts = Prompts(data["prompt_latents"], data["prompt_mask"][..., None])
    points = list(
        sampler.walk(prompts, config, data["grid"].double().numpy()[:-1], lambda *_: noises.pop(0).flatten(1))
    )
    assert_relative(torch.tensor([point.level for point in points]), data["step_t"], 1e-6)
    assert_relative(torch.stack([point.state for point in points]), data["step_z"].flatten(2), 2e-4)
    assert_relative(torch.stack([point.prediction for point in points]), data["step_x_pred"].flatten(2), 2e-4)
    end = sampler.endpoint(points[-1], config)
    assert_relative(end, data["decoder_input"].flatten(1), 2e-4)
    head = method.network.token_head
    assert_relative(
        head.out(head.features(sampler.decoder_states(end, config.guidance))), data["logits"], 2e-4
    )
    assert torch.equal(sampler.decode(end, config.guidance)[0], data["tokens"])


def test_the_checkpoint_gives_its_ema_and_its_sizes():
    weights, _ = read_elf_checkpoint(FOLDER / SETTINGS["checkpoint"]["file"], None)
    torch.testing.assert_close(weights, tensors("weights"), rtol=0, atol=1e-6)
    shape, expected = elf_shape_of(weights), golden.shape_of(SETTINGS["model"])
    assert shape.mlp_width == expected.mlp_width
    assert shape.model_copy(update={"mlp_ratio": expected.mlp_ratio}) == expected
