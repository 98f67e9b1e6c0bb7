"""The recorded gradients, fed through DeepSpeed and our sharded optimizer, give the recorded weights."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import elf_reg_golden as golden
import runs
from flowlm.methods.interface import Method, Term
from flowlm.models.published import from_published
from flowlm.training.engine import Engine
from flowlm.training.optimizer import OptimizerConfig, ShardedOptimizer, kind_of
from flowlm.training.ranks import join_ranks

pytestmark = pytest.mark.golden

SETTINGS = golden.SETTINGS["optimizer"]


class Linear(Method):
    """A loss whose gradient is whatever the batch holds."""

    def __init__(self):
        super().__init__()
        self.names, weights = zip(*from_published(golden.tensors("weights")).items(), strict=True)
        for index, weight in enumerate(weights):
            self.register_parameter(str(index), torch.nn.Parameter(weight))

    terms = flops = draw = lambda *_: None

    def forward(self, batch, draws):
        return {
            "loss": sum(
                (getattr(self, str(i)) * batch.gradients[name]).sum() for i, name in enumerate(self.names)
            )
        }


def check_three_steps(stage):
    config = OptimizerConfig(
        lr=SETTINGS["lr"],
        warmup_steps=SETTINGS["warmup_steps"],
        clip=SETTINGS["clip_norm"],
        muon_momentum=SETTINGS["muon_momentum"],
        newton_schulz_steps=SETTINGS["newton_schulz_steps"],
        adam_beta1=SETTINGS["adam_betas"][0],
        adam_beta2=SETTINGS["adam_betas"][1],
        adam_eps=SETTINGS["adam_eps"],
        ema=SETTINGS["ema_decays"],
        ema_warmup_updates=SETTINGS["ema_warmup_updates"],
    )
    recorded, ranks, method = golden.tensors("optimizer"), join_ranks(), Linear()
    optimizer = ShardedOptimizer(method.parameters(), config, "fp32")
    engine = Engine(method, optimizer, stage, ranks)

    def compare(kind, prefix):
        expected = from_published(
            {k.removeprefix(prefix): v for k, v in recorded.items() if k.startswith(prefix)}
        )
        actual = optimizer.partition.assemble(optimizer.shards[kind])
        by_name = {name: actual[str(index)].cpu() for index, name in enumerate(method.names)}
        torch.testing.assert_close(by_name, expected, rtol=0, atol=1e-6)

    for number, file in enumerate(SETTINGS["gradient_files"]):
        optimizer.lr = config.learning_rate(number, 1, 3)
        assert optimizer.lr == pytest.approx(SETTINGS["lr_per_step"][number])
        gradients = from_published(load_file(golden.FOLDER / file, str(ranks.device)))
        engine.backward(
            SimpleNamespace(gradients=gradients, is_filler=False, is_last=True),
            {"loss": Term(1 / ranks.count, 1)},
        )
        engine.advance()
        assert engine.gradient_norm == pytest.approx(recorded[f"grad_norm.step{number + 1}"].item(), rel=2e-5)
        if number:
            compare(kind_of(0), f"step{number + 1}.")
    for decay in config.ema:
        compare(kind_of(decay), f"ema_{decay}.")
    engine.close()


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_on_one_rank(stage):
    check_three_steps(stage)


def test_with_matrices_cut_over_three_ranks():
    runs.on_ranks(3, [["test_optimizer_golden", "check_three_steps", stage] for stage in (1, 2, 3)])
