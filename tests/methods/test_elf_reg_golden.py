import numpy as np
import pytest
import torch

import elf_reg_golden as golden
from elf_reg_golden import CPU, DATA, MODEL, SETTINGS, assert_relative, tensors
from flowlm.data.shards import ShardReader
from flowlm.data.tokens import TokenSet, TokenWriter
from flowlm.diffusion.grids import power_grid
from flowlm.methods.elf_sampling import ElfSampler, Prompts, SamplerConfig
from flowlm.methods.interface import objective
from flowlm.methods.prompting import until_eos
from flowlm.models.elf import Latents
from flowlm.models.frozen import FrozenModel
from flowlm.models.published import from_published
from flowlm_launch.bench.plain_step import PlainStep
from flowlm_prep.cache import CacheConfig, CacheJob, cache

pytestmark = pytest.mark.golden


def through_the_cache(rows, folder):
    """Token shards, then feature shards, then the training reader."""
    writer = TokenWriter(folder, MODEL["max_length"], golden.VOCABULARY)
    writer.add("train", rows.ids[rows.is_valid], rows.prompt_len, rows.total_len)
    writer.finish({})
    split = TokenSet(folder).splits["train"]
    config = CacheConfig(dir=str(folder), codec="fp32", shard_rows=3)
    widths = {"encoder": MODEL["latent_dim"], "teacher": MODEL["teacher_dim"]}
    jobs = [CacheJob.of(name, f, widths[name], split, config, False) for name, f in golden.features().items()]
    cache(jobs)
    return {job.name: ShardReader(job.shards).fetch(np.arange(len(rows)), rows, CPU)() for job in jobs}


@pytest.mark.parametrize("name", ["batch", "batch_inner_special"])
def test_features(name, tmp_path):
    batch = tensors(name)
    rows = golden.rows_of(batch)
    assert np.array_equal(rows.ids, batch["input_ids"])
    assert np.array_equal(rows.is_content, batch["content_mask"])
    assert np.array_equal(rows.is_response_content, batch["repa_mask"])

    values = through_the_cache(rows, tmp_path)
    assert_relative(values["encoder"], batch["latents"].flatten(0, 1), 2e-5)
    for row, stored in enumerate(values["teacher"].split((batch["repa_mask"].sum(1) + 2).tolist())):
        assert_relative(stored[0], batch["reg_target"][row], 2e-5)
        assert_relative(stored[1], batch["repa_reg_target"][row], 2e-5)
        if len(stored) > 2:
            assert_relative(stored[2:], batch["repa_target"][row, batch["repa_mask"][row]], 2e-5)


@pytest.mark.parametrize("mode", ["denoise", "decode"])
def test_forward(mode):
    data, method = tensors("forward"), golden.method()
    network, decoding = method.network, mode == "decode"
    self_cond = Latents(data["self_cond"] * (not decoding), data["reg_self_cond"] * (not decoding))
    t = torch.ones_like(data["t"]) if decoding else data["t"]
    hidden = network(
        Latents(data["z"], data["reg_z"]),
        self_cond,
        t,
        data["w"],
        torch.full_like(t, decoding),
        MODEL["repa_depth"],
    )
    prediction = network.predict(hidden)
    assert_relative(prediction.text, data[f"{mode}.x_pred"], 2e-5)
    assert_relative(prediction.reg, data[f"{mode}.reg_pred"], 2e-5)
    assert_relative(hidden.tapped, data[f"{mode}.repa_hidden"], 2e-5)
    assert_relative(method.repa.layers(hidden.tapped), data[f"{mode}.repa_projected"], 2e-5)
    if decoding:
        head = network.token_head
        assert_relative(head.out(head.features(hidden.last.text)), data["decode.logits"], 2e-5)


def assert_gradients(method, name):
    expected = from_published(tensors(f"grads_{name}"))
    assert expected.keys() == dict(method.named_parameters()).keys()
    for key, parameter in method.named_parameters():
        assert_relative(parameter.grad, expected[key], 2e-4, key)


@pytest.mark.parametrize("name", ["a", "b"])
def test_losses_and_gradients(name, tmp_path):
    train, method, rows = tensors(f"train_{name}"), golden.method(), golden.rows_of(tensors("batch"))
    batch = golden.batch_of(rows, through_the_cache(rows, tmp_path))
    sums, terms = method(batch, golden.draws_of(train)), method.terms(batch.step)
    part = {key: sums[key] * term.scale for key, term in terms.items()}
    assert_relative(part["flow"] + part["ce"], train["loss.text"], 2e-5)
    assert_relative(part["reg"] / method.reg_config.weight, train["loss.reg"], 2e-5)
    assert_relative(part["repa"] / method.repa_config.weight, train["loss.repa"], 2e-5)
    scored, is_decoder = tensors("batch")["loss_mask"], train["draw.decoder_row"]
    assert_relative(sums["ce"] / scored[is_decoder].sum(), train["loss.ce_mean"], 2e-5)
    assert_relative(sums["flow"] / scored[~is_decoder].sum(), train["loss.l2_mean"], 2e-5)

    total = objective(sums, terms)
    assert_relative(total, train["loss.total"], 2e-5)
    total.backward()
    assert_gradients(method, name)


@pytest.mark.parametrize("name", ["a", "b"])
def test_the_plain_step_is_the_published_one(name):
    train, method = tensors(f"train_{name}"), golden.method()
    encoder = FrozenModel(golden.FOLDER / "encoder", [DATA["encoder_layer"]], CPU, "fp32")
    layers = [DATA["repa_teacher_layer"], DATA["reg_teacher_layer"]]
    plain = PlainStep(
        method, encoder, DATA["encoder_layer"], FrozenModel(golden.FOLDER / "teacher", layers, CPU, "fp32")
    )
    losses = plain.losses(golden.rows_of(tensors("batch")), golden.draws_of(train))
    for term in ("text", "reg", "repa", "total"):
        assert_relative(losses[term], train[f"loss.{term}"], 2e-5, term)
    losses["total"].backward()
    assert_gradients(method, name)


@pytest.mark.parametrize("name", SETTINGS["samplers"])
@torch.no_grad()
def test_sampler(name):
    data, settings, method = tensors(f"sampler_{name}"), SETTINGS["samplers"][name], golden.method()
    nfe = settings["nfe"]
    config = SamplerConfig(
        nfe=nfe,
        guidance=settings["w"],
        early_stop="rho" in settings,
        renoise="eta" in settings,
        eta=settings.get("eta", 0),
    )
    times = data["grid"].double().numpy()[: nfe - 1]
    if config.renoise:
        times = power_grid(data["reference_grid"][nfe - 2].item(), nfe - 1, settings["power"])
    text_noise = [data["noise"], *data.get("fresh_noise", [])]
    reg_noise = [data["reg_noise"], *data.get("fresh_reg_noise", [])]

    def recorded_noise(draw, _size):
        return (reg_noise if draw.endswith("reg") else text_noise).pop(0).flatten(1)

    sampler = ElfSampler(method.network, method.objective.path, MODEL["max_length"])
    prompts = Prompts(data["prompt_latents"], data["prompt_mask"][..., None])
    points = list(sampler.walk(prompts, config, times, recorded_noise))
    assert len(points) == settings["denoiser_calls"] == len(config.times(method.objective.path, 0))
    assert_relative(torch.tensor([point.level for point in points]), data["step_t"], 1e-6)
    for k, point in enumerate(points):
        for ours, keys in (
            (point.state, ("step_z", "step_reg_z")),
            (point.prediction, ("step_x_pred", "step_reg_pred")),
        ):
            for part, key in zip(sampler.split(ours), keys, strict=True):
                assert_relative(part, data[key][k], 2e-4, f"{key} {k}")

    end = sampler.endpoint(points[-1], config)
    assert_relative(sampler.split(end).text, data["decoder_input"], 2e-4)
    assert_relative(sampler.split(end).reg, data["decoder_reg_input"], 2e-4)
    head = method.network.token_head
    assert_relative(
        head.out(head.features(sampler.decoder_states(end, config.guidance))), data["logits"], 2e-4
    )
    tokens, _ = sampler.decode(end, config.guidance)
    assert torch.equal(tokens, data["tokens"])
    for row, length in enumerate(data["prompt_mask"].sum(1)):
        ids, ended = until_eos(tokens[row, length:].tolist(), DATA["eos_token_id"])
        assert ended == data["eos_emitted"][row]
        assert len(ids) + ended == data["response_len"][row]
        assert ids == data["response_ids"][row, : len(ids)].tolist()
