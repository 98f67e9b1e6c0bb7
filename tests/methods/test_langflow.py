"""LangFlow against its equations written out in full, and against cases with known answers."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from flowlm.data.batches import Batch, Step
from flowlm.data.tokens import TokenRows, Vocabulary
from flowlm.diffusion.gamma import alpha_of, levels_at, sigma_of
from flowlm.diffusion.samplers import Prompts
from flowlm.methods.interface import objective
from flowlm.methods.langflow import LangFlowMethod, LangFlowObjective
from flowlm.methods.langflow_sampling import LangFlowSampler
from flowlm.models import logits
from flowlm.models.langflow import LangFlowNetwork, LangFlowShape

SHAPE = LangFlowShape(width=16, depth=1, heads=2, condition_width=8, dropout=0, vocabulary=5)
CHANCES = torch.tensor([0.5, 0.25, 0.125, 0.0625, 0.0625])
ENTROPY = -(CHANCES * CHANCES.log()).sum().item()


def method_with(noise=0.0, **settings):
    torch.manual_seed(0)
    method = LangFlowMethod(
        LangFlowNetwork(SHAPE, "fp32"), LangFlowObjective(**{"gumbel_location": 1.0, **settings})
    )
    for parameter in method.parameters():
        parameter.data += noise * torch.randn_like(parameter)
    return method


def ideal_for_independent_tokens(**settings):
    """The network starts at zero, so with log-priors as its bias the analytic term makes it exact."""
    method = method_with(**settings).requires_grad_(False).eval()
    method.network.token_weights.out_bias.copy_(CHANCES.log())
    return method


def batch_of(rows, canvas, number=0):
    ids = np.random.default_rng(0).choice(5, (rows, canvas), p=CHANCES.double().numpy())
    step = Step(0, number, np.arange(rows), TokenRows.pad(ids, [0] * rows, canvas, Vocabulary(5, 0, [])))
    return Batch(step, step.row_ids, {}, torch.device("cpu"))


def test_the_step_equals_the_equations_on_whole_tensors(monkeypatch):
    monkeypatch.setattr(logits, "CHUNK_LOGITS", {"cpu": 0})
    monkeypatch.setattr(logits, "MIN_CHUNK_POSITIONS", 7)
    method, batch = method_with(0.2, bias_ramp_steps=10), batch_of(9, 6, number=4)
    network, draws, ids = method.network, method.draw(batch), torch.from_numpy(batch.rows.ids)
    assert draws.is_self_conditioned.sum() in (2, 3)
    assert np.array_equal(np.floor(draws.quantile * 9), np.arange(9))  # one row in each stratum

    weights, (location, scale, entropy) = network.token_weights, network.gumbel.values
    table = 4 * weights.embedding / weights.embedding.norm(dim=1, keepdim=True)
    gamma = (location - scale * torch.tensor(-np.log(draws.quantile)).log().float()).detach()
    alpha, sigma = (torch.sigmoid(sign * gamma).sqrt()[:, None, None] for sign in (-1, 1))
    z = alpha * table[ids] + sigma * draws.noise

    def all_logits(estimate):
        hidden = network(z, estimate, gamma)[..., :16]
        return hidden @ weights.out.T + weights.out_bias + 0.4 * alpha / sigma**2 * z @ table.T

    estimate = (all_logits(torch.zeros_like(z)).softmax(-1) @ table).detach()
    estimate *= torch.from_numpy(draws.is_self_conditioned)[:, None, None]
    ce = F.cross_entropy(all_logits(estimate).transpose(1, 2), ids, reduction="none")
    fitted = entropy * torch.exp(-torch.exp(-(gamma - location) / scale))
    expected = ce.mean() + (fitted - ce.mean(1).detach()).square().mean()

    loss = objective(method(batch, draws), method.terms(batch.step))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, method.parameters()) for each in (loss, expected)))


def test_the_ode_bound_of_an_exact_model_is_the_exact_likelihood():
    sampler = LangFlowSampler(ideal_for_independent_tokens().network, "gumbel", True)
    ids = torch.from_numpy(batch_of(256, 8).rows.ids)
    gammas = sampler.gammas(np.linspace(0, 1, 129))
    bound = sum(
        sampler.bound(ids, ids >= 0, lambda: torch.randn(256, 8, 16), gammas[0], gammas, "heun2", "off")
    )
    excess = (bound + CHANCES.log()[ids].sum(1)) / 8
    assert excess.std() / 16 < 0.05 * ENTROPY
    assert abs(excess.mean()) < 3 * excess.std() / 16


@pytest.mark.parametrize("schedule", ["gumbel", "uniform_sigma2"])
def test_the_variational_bound_of_an_exact_model_is_the_entropy(schedule):
    method, batch = ideal_for_independent_tokens(schedule=schedule), batch_of(4000, 8)
    bound = method(batch, method.draw(batch))["bound"] / method.terms(batch.step)["bound"].items
    assert bound.item() == pytest.approx(ENTROPY, rel=0.05)


def test_attached_self_conditioning_gives_the_field_s_true_divergence():
    sampler = LangFlowSampler(method_with(0.5).network.requires_grad_(False).eval(), "gumbel", True)
    ids, noise, gamma = torch.tensor([[1, 2]]), torch.randn(1, 2, 16), torch.tensor([2.0])
    z = alpha_of(2) * sampler.tokens.table[ids] + sigma_of(2) * noise

    def field(z):
        first = sampler.tokens.mean_embedding(sampler.network(z, torch.zeros_like(z), gamma))
        return sampler.tokens.mean_embedding(sampler.network(z, first, gamma))

    basis = torch.eye(32).view(32, 1, 2, 16)
    trace = sum(((field(z + 0.01 * e) - field(z - 0.01 * e)) * e).sum() / 0.02 for e in basis)
    expected = sigma_of(2) * trace * (math.exp(-1) - math.exp(-1.5))

    def flow(mode):
        draws, rows = [noise.expand(32, -1, -1), basis[:, 0]], ids.expand(32, -1)
        return (
            sampler.bound(rows, rows >= 0, lambda: draws.pop(0), 2.0, [2.0, 3.0], "euler", mode)
            .flow.sum()
            .item()
        )

    assert flow("attached") == pytest.approx(expected.item(), rel=0.01)
    assert flow("detached") != pytest.approx(expected.item(), rel=0.03)


@pytest.mark.parametrize(("temperature", "is_exact"), [(1.0, True), (0.5, False)])
def test_an_exact_model_samples_its_distribution_and_holds_a_prompt(temperature, is_exact):
    sampler = LangFlowSampler(ideal_for_independent_tokens().network, "gumbel", True)
    noise, prompt, grid = torch.randn(1000, 8, 16), torch.tensor([4, 3]), sampler.grid(128)
    prompts = Prompts(
        sampler.tokens.table[prompt].expand(1000, -1, -1), torch.ones(1000, 2, 1, dtype=torch.bool)
    )
    *_, last = sampler.walk(prompts, noise, grid, temperature)
    on_path = alpha_of(last.level) * prompts.latents + sigma_of(last.level) * noise[:, :2]
    torch.testing.assert_close(last.state[:, :2], on_path, rtol=0, atol=1e-4)
    shares = (
        sampler.best_tokens(sampler.read_out(last, grid[-1]))[:, 2:].flatten().bincount(minlength=5) / 6000
    )
    assert torch.allclose(shares, CHANCES, atol=0.025) == is_exact


def test_the_schedule_stays_valid_whatever_the_optimizer_does():
    network = method_with().network
    network.gumbel.values.data = torch.tensor([-1.0, -0.5, 0.0])
    gamma, density = levels_at("gumbel", torch.linspace(0, 1, 9, dtype=torch.float64), network.gumbel())
    assert (network.gumbel()[1:] > 0).all()
    assert (gamma.diff() > 0).all()
    assert (density > 0).all()
