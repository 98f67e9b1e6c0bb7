"""A run does not depend on ranks, ZeRO stage or micro-batch, and may change all three when it resumes."""

import functools
from pathlib import Path

import pytest
import torch

import runs
from plain_training import train_plainly

# Seven rows divide evenly among no ranks. A micro-batch of one leaves a rank without most kinds of row,
# and on two or three ranks with a micro-batch that has no row at all.
BASE = ["train.steps=6", "train.global_batch=7", "cache.codec=fp32", "optimizer.clip=0.5"]
RECIPES = ["smoke", "langflow-smoke", str(Path(__file__).with_name("elastic-smoke.yaml"))]
# ranks, ZeRO stage, micro-batch, activation checkpointing
LAYOUTS = [
    *[(1, stage, micro, stage == 1) for stage, micro in enumerate([7, 3, 1, 4])],
    *[(2, stage, micro, stage != 1) for stage, micro in enumerate([1, 1, 4, 2])],
    *[(3, stage, micro, False) for stage, micro in enumerate([2, 3, 1, 1])],
]
# One run, continued in turn on each of these (ranks, stage, up to step).
RELAY = [(2, 3, 2), (2, 0, 3), (1, 2, 4), (3, 1, 5), (3, 3, 6)]

pytestmark = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: Path(recipe).stem)


def options(stage, micro=2, recompute=False):
    return [
        f"train.zero_stage={stage}",
        f"train.micro_batch={micro}",
        f"train.activation_checkpointing={recompute}",
    ]


def runs_on(ranks):
    """Each run's folder name and overrides."""
    yield from ((str(layout), *options(*layout[1:])) for layout in LAYOUTS if layout[0] == ranks)
    yield from (("relay", *options(stage), f"train.steps={to}") for n, stage, to in RELAY if n == ranks)
    if ranks == 2:
        yield from ((f"unclipped-{stage}", *options(stage), "optimizer.clip=null") for stage in (0, 2))
        for stage in (1, 3):
            yield (f"whole-{stage}", *options(stage))
            yield from ((f"resumed-{stage}", *options(stage), f"train.steps={to}") for to in (3, 6))


@pytest.fixture(scope="module")
def outputs(tmp_path_factory, cache):
    root = tmp_path_factory.mktemp("layouts")
    for ranks in (2, 1, 3):
        calls = [
            ["runs", "train_recipe", recipe, root / Path(recipe).stem / name, cache, *BASE, *overrides]
            for recipe in RECIPES
            for name, *overrides in runs_on(ranks)
        ]
        runs.on_ranks(ranks, calls)
    return root


@pytest.fixture(scope="module")
def assert_as_plain(outputs, cache):
    @functools.cache
    def reference(recipe, *overrides):
        return train_plainly(runs.experiment(outputs / "plain", cache, *BASE, *overrides, recipe=recipe))

    def compare(recipe, name, *overrides):
        (start, expected), actual = (
            reference(recipe, *overrides),
            runs.saved(outputs / Path(recipe).stem / name),
        )
        for kind, tensors in expected.items():
            runs.assert_same_update(actual[kind], tensors, start)
        assert [row["step"] for row in runs.metrics(outputs / Path(recipe).stem / name)] == [1, 2, 3, 4, 5, 6]

    return compare


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_every_layout_matches_plain_pytorch(outputs, assert_as_plain, recipe, layout):
    assert_as_plain(recipe, str(layout))
    assert (
        max(row["grad_norm"] for row in runs.metrics(outputs / Path(recipe).stem / str(layout))) > 0.5
    )  # it was clipped


@pytest.mark.parametrize("stage", [0, 2])
def test_without_clipping(assert_as_plain, recipe, stage):
    assert_as_plain(recipe, f"unclipped-{stage}", "optimizer.clip=null")


def test_a_run_passes_between_rank_counts_and_stages(assert_as_plain, recipe):
    assert_as_plain(recipe, "relay")


@pytest.mark.parametrize("stage", [1, 3])
def test_resuming_on_two_ranks_is_exact(outputs, recipe, stage):
    whole, resumed = (
        runs.saved(outputs / Path(recipe).stem / f"{name}-{stage}") for name in ("whole", "resumed")
    )
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_logged_figures_do_not_depend_on_the_layout(outputs, recipe):
    first, *others = (runs.metrics(outputs / Path(recipe).stem / str(layout)) for layout in LAYOUTS)
    for other in others:
        for row, expected in zip(other, first, strict=True):
            keys = [key for key in expected if "loss" in key or key == "grad_norm"]
            assert [row[key] for key in keys] == pytest.approx([expected[key] for key in keys], rel=1e-4)
