"""A run does not depend on ranks, ZeRO stage or micro-batch, and may change all three when it resumes."""

import functools

import pytest

import runs
from plain_training import train_plainly

# Seven rows divide evenly among no ranks. A micro-batch of one leaves a rank without two of the three
# kinds of row, and on two or three ranks with a micro-batch that has no row at all.
BASE = ["train.steps=6", "train.global_batch=7", "cache.codec=fp32"]
# ranks, ZeRO stage, micro-batch, activation checkpointing
LAYOUTS = [
    *[(1, stage, micro, stage == 1) for stage, micro in enumerate([7, 3, 1, 4])],
    *[(2, stage, micro, stage != 1) for stage, micro in enumerate([1, 1, 4, 2])],
    *[(3, stage, micro, False) for stage, micro in enumerate([2, 3, 1, 1])],
]
# One run, continued in turn on each of these (ranks, stage, up to step).
RELAY = [(2, 3, 2), (2, 0, 3), (1, 2, 4), (3, 1, 5), (3, 3, 6)]


def options(stage, micro=2, recompute=False):
    return [
        f"train.zero_stage={stage}",
        f"train.micro_batch={micro}",
        f"train.activation_checkpointing={recompute}",
    ]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory, cache):
    root = tmp_path_factory.mktemp("layouts")

    def call(name, *overrides):
        return ["runs", "train", root / name, cache, *BASE, *overrides]

    for ranks in (2, 1, 3):
        calls = [call(str(layout), *options(*layout[1:])) for layout in LAYOUTS if layout[0] == ranks]
        calls += [call("relay", *options(stage), f"train.steps={to}") for n, stage, to in RELAY if n == ranks]
        if ranks == 2:
            calls += [call(f"unclipped-{stage}", *options(stage), "optimizer.clip=null") for stage in (0, 2)]
            for stage in (1, 3):
                calls += [call(f"whole-{stage}", *options(stage))]
                calls += [call(f"resumed-{stage}", *options(stage), f"train.steps={to}") for to in (3, 6)]
        runs.on_ranks(ranks, calls)
    return root


@pytest.fixture(scope="module")
def assert_as_plain(tmp_path_factory, cache):
    @functools.cache
    def reference(*overrides):
        return train_plainly(runs.experiment(tmp_path_factory.mktemp("plain"), cache, *BASE, *overrides))

    def compare(output, *overrides):
        (start, expected), actual = reference(*overrides), runs.saved(output)
        for kind, tensors in expected.items():
            runs.assert_same_update(actual[kind], tensors, start)
        assert [row["step"] for row in runs.metrics(output)] == [1, 2, 3, 4, 5, 6]

    return compare


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_every_layout_matches_plain_pytorch(outputs, assert_as_plain, layout):
    assert_as_plain(outputs / str(layout))
    assert max(row["grad_norm"] for row in runs.metrics(outputs / str(layout))) > 1  # so clipping took part


@pytest.mark.parametrize("stage", [0, 2])
def test_without_clipping(outputs, assert_as_plain, stage):
    assert_as_plain(outputs / f"unclipped-{stage}", "optimizer.clip=null")


def test_a_run_passes_between_rank_counts_and_stages(outputs, assert_as_plain):
    assert_as_plain(outputs / "relay")


@pytest.mark.parametrize("stage", [1, 3])
def test_resuming_on_two_ranks_is_exact(outputs, stage):
    runs.assert_identical(outputs / f"resumed-{stage}", outputs / f"whole-{stage}")


def test_logged_figures_do_not_depend_on_the_layout(outputs):
    first, *others = (runs.metrics(outputs / str(layout)) for layout in LAYOUTS)
    keys = ["loss", "loss_flow", "loss_ce", "loss_reg", "loss_repa", "grad_norm"]
    for other in others:
        for row, expected in zip(other, first, strict=True):
            assert [row[key] for key in keys] == pytest.approx([expected[key] for key in keys], rel=1e-4)
