import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from elf_reg_golden import ROOT, assert_relative
from flowlm.diffusion.gamma import noised
from flowlm.diffusion.samplers import Prompts
from flowlm.methods.langflow_sampling import LangFlowSampler
from flowlm.model_folder import network_weights
from flowlm.models.fitting import with_weights
from flowlm.models.langflow import LangFlowNetwork
from flowlm.models.published_langflow import read_langflow_checkpoint

pytestmark = pytest.mark.golden

FOLDER = ROOT / "langflow"
SETTINGS = json.loads((FOLDER / "settings.json").read_text())
VOCABULARY = SETTINGS["model"]["vocab_size"]


def tensors(name):
    return load_file(FOLDER / f"{name}.safetensors")


@pytest.fixture(scope="module")
def sampler():
    published = read_langflow_checkpoint(FOLDER / "checkpoint")
    network = with_weights(
        lambda: LangFlowNetwork(published.shape, "fp32"), network_weights(published.weights)
    )
    return LangFlowSampler(network, "gumbel", published.self_conditioned)


def logits_of(sampler, features):
    layer = sampler.tokens.layer
    return (layer.products(features) + layer.bias)[..., :VOCABULARY]


def test_forward(sampler):
    data, network, tokens = tensors("forward"), sampler.network, sampler.tokens
    assert_relative(tokens.table, data["embedding_table"], 2e-5)
    z, gamma = noised(tokens.table[data["input_ids"]], data["noise"], data["gamma"]), data["gamma"]
    assert_relative(z, data["z"], 2e-5)
    features = network(z, torch.zeros_like(z), gamma)
    assert_relative(logits_of(sampler, features), data["logits"], 2e-5)
    assert_relative(
        logits_of(sampler, network(z, torch.zeros_like(z), gamma, 0.0)), data["backbone_logits"], 2e-5
    )
    assert_relative(tokens.mean_embedding(features), data["self_cond"], 2e-5)
    assert_relative(logits_of(sampler, network(z, data["self_cond"], gamma)), data["logits_self_cond"], 2e-5)


def test_schedule(sampler):
    """The recorded values went through an fp32 inverse CDF, which is 0.011 off at the top quantile."""
    data = tensors("forward")
    errors = np.abs(
        np.array(sampler.gammas(data["quantile"].double().numpy())) - data["quantile_gamma"].numpy()
    )
    assert (errors < np.where(data["quantile"] > 0.9999, 0.02, 5e-4)).all()
    assert np.allclose(
        sampler.grid(SETTINGS["sampler"]["steps"]), tensors("sampler")["gamma"], rtol=0, atol=0.02
    )


def test_sampler(sampler):
    data = tensors("sampler")
    gammas, noise = data["gamma"].tolist(), data["noise"]
    points = list(sampler.walk(Prompts(noise[:, :0], noise[:, :0, :1].bool()), noise, gammas, 1.0))
    assert_relative(torch.stack([point.state for point in points]), data["step_z"][:-1], 2e-4)
    assert_relative(torch.stack([point.prediction for point in points]), data["step_x_pred"], 2e-4)
    features = sampler.read_out(points[-1], gammas[-1])
    assert_relative(logits_of(sampler, features), data["logits"], 2e-4)
    assert torch.equal(sampler.best_tokens(features), data["tokens"])


@pytest.mark.parametrize("name", SETTINGS["nll"])
def test_likelihood(sampler, name):
    data, settings = tensors(f"nll_{name}"), SETTINGS["nll"][name]
    noises = [data["eps"], *data["probes"]]
    mode = "detached" if settings["self_conditioning"] else "off"
    grid = data["gamma_start"].item(), data["gamma"].tolist()
    bound = sampler.bound(
        data["input_ids"], data["valid_mask"], lambda: noises.pop(0), *grid, settings["method"], mode
    )
    assert not noises
    for term, value in {**bound._asdict(), "total": sum(bound)}.items():
        torch.testing.assert_close(value.float(), data[term], rtol=0, atol=5e-4, msg=term)
