"""The fast step against the plain one, and the distribution of its draws."""

import numpy as np
import pytest
import torch

import runs
from flowlm.data.batches import Batch, Step
from flowlm.methods.elf_draws import ElfObjective, deal_kinds, draw_elf
from flowlm.methods.interface import objective
from flowlm.models import logits
from flowlm.models.frozen import FrozenModel
from flowlm_launch.bench.plain_step import PlainStep

CPU = torch.device("cpu")


def batch_of(experiment, rows, number=0, with_features=True):
    row_ids = np.arange(rows) % 96
    step = Step(0, number, row_ids, experiment.tokens.splits["train"].read(row_ids))
    features = {name: feature(step.rows) for name, feature in experiment.features().items() if with_features}
    return Batch(step, np.arange(rows), features, CPU)


def randomized(experiment):
    """Also the layers that start at zero, which would hide most gradients."""
    torch.manual_seed(0)
    method = experiment.method(10)
    for parameter in method.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return method


def loss_and_gradients(method, loss):
    return loss.detach(), dict(
        zip(dict(method.named_parameters()), torch.autograd.grad(loss, method.parameters()), strict=True)
    )


def fast(method, batch):
    return loss_and_gradients(method, objective(method(batch, method.draw(batch)), method.terms(batch.step)))


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["reg.enabled=false"],
        ["repa.enabled=false"],
        ["reg.enabled=false", "repa.enabled=false"],
        ["model.restrict_vocabulary=true"],
    ],
    ids=str,
)
def test_the_fast_step_equals_the_plain_one(tmp_path, cache, overrides, monkeypatch):
    monkeypatch.setattr(logits, "CHUNK_LOGITS", {"cpu": 0})
    monkeypatch.setattr(logits, "MIN_CHUNK_POSITIONS", 17)
    experiment = runs.experiment(tmp_path, cache, *overrides)
    method, batch = randomized(experiment), batch_of(experiment, 11)
    frozen = {
        role: FrozenModel(model.folder(weights=True), [2, 3], CPU, "fp32")
        for role, model in experiment.frozen.items()
    }
    plain = PlainStep(method, frozen["encoder"], 2, frozen.get("teacher"))
    expected_loss, expected = loss_and_gradients(
        method, plain.losses(batch.rows, method.draw(batch))["total"]
    )
    loss, gradients = fast(method, batch)
    torch.testing.assert_close(loss, expected_loss, rtol=2e-5, atol=0)
    for name, gradient in expected.items():
        assert (gradients[name] - gradient).abs().max() <= 2e-4 * gradient.abs().max(), name


def test_bf16_keeps_fp32_gradients_close_to_the_exact_ones(tmp_path, cache):
    exact, mixed = (runs.experiment(tmp_path, cache, f"train.precision={p}") for p in ("fp32", "bf16"))
    (loss, expected), (mixed_loss, gradients) = (
        fast(randomized(e), batch_of(exact, 10)) for e in (exact, mixed)
    )
    assert {mixed_loss.dtype, *(gradient.dtype for gradient in gradients.values())} == {torch.float32}
    assert 0 < abs(mixed_loss / loss - 1) < 0.01
    difference = torch.cat([(gradients[name] - gradient).flatten() for name, gradient in expected.items()])
    assert difference.norm() < 0.05 * torch.cat([gradient.flatten() for gradient in expected.values()]).norm()


@pytest.mark.parametrize(("decoder_prob", "self_cond_prob"), [(0.2, 0.5), (0.13, 0.7)])
def test_every_position_gets_each_kind_at_the_published_rate(tmp_path, cache, decoder_prob, self_cond_prob):
    rows = batch_of(runs.experiment(tmp_path, cache), 23, with_features=False).rows
    settings = ElfObjective(decoder_prob=decoder_prob, self_cond_prob=self_cond_prob)
    kinds = np.array([deal_kinds(settings, Step(0, number, None, rows)) for number in range(4000)])
    assert np.allclose(kinds[:, 0].mean(0), decoder_prob, atol=0.03)
    assert np.allclose(kinds[:, 1].mean(0), (1 - decoder_prob) * self_cond_prob, atol=0.03)
    assert np.ptp(kinds[:, 0, 3:19].sum(1)) == 1


def test_the_draws_follow_the_published_distributions(tmp_path, cache):
    draws = draw_elf(
        ElfObjective(), batch_of(runs.experiment(tmp_path, cache), 4000, with_features=False), 2, 3
    )
    for values, mean in [(draws.t, -1.5), (draws.decoder_lambda[draws.is_decoder], 0.8)]:
        logit = np.log(values / (1 - values))
        assert (logit.mean(), logit.std()) == pytest.approx((mean, 0.8), abs=0.04)
    uniform = np.log((1 + draws.w) / 1.5) / np.log(4)
    assert np.allclose(np.sort(uniform), np.linspace(0, 1, 4000), atol=0.03)
    assert (draws.noise.text.mean(), draws.noise.text.std()) == pytest.approx((0, 1), abs=0.01)
    assert len(draws.noise.reg.unique(dim=0)) == 4000
