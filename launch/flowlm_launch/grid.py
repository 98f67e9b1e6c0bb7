"""A grid of runs over one recipe: every case, with every combination of values, with every seed."""

import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path

from flowlm.errors import FlowlmError
from flowlm_launch.experiment import Experiment
from flowlm_launch.recipe import load_recipe

MAX_RUNS = 1000

# A part of a run's folder name, and the overrides that it stands for.
Choice = tuple[str, list[str]]


def _values_of(vary: Sequence[str]) -> list[Choice]:
    key, *values = vary
    if "=" in key or not values:
        raise FlowlmError(f"--vary takes a key and then its values, as in --vary repa.depth 2 4; not '{key}'")
    return [(f"{key}={value}", [f"{key}={value}"]) for value in values]


def _cases(cases: Sequence[Sequence[str]]) -> list[Choice]:
    for name, *_ in cases:
        if "=" in name:
            raise FlowlmError(f"--case takes a name and then its overrides, and '{name}' is not a name")
    return [(name, overrides) for name, *overrides in cases]


def grid_of(
    recipe: str,
    overrides: Sequence[str],
    cases: Sequence[Sequence[str]],
    varied: Sequence[Sequence[str]],
    seeds: Sequence[int],
) -> tuple[Path, list[Experiment]]:
    """The grid's folder, and its runs, each in a folder inside it. They share the recipe's cache."""
    axes = [_cases(cases), *map(_values_of, varied), [(f"seed={seed}", [f"seed={seed}"]) for seed in seeds]]
    axes = [axis for axis in axes if axis]
    if not axes:
        raise FlowlmError("a grid needs --case, --vary or --seeds")
    if (count := math.prod(map(len, axes))) > MAX_RUNS:
        raise FlowlmError(f"the grid has {count:,} runs, and the limit is {MAX_RUNS:,}")
    folder = Path(load_recipe(recipe, overrides).output)
    if not any(override.startswith("output=") for override in overrides):
        folder = folder.with_name(f"{folder.name}-grid")  # not inside the recipe's own run
    runs: dict[str, Experiment] = {}
    for choices in itertools.product(*axes):
        name = ",".join(re.sub(r"[^\w.=+-]+", "_", label).lstrip(".") for label, _ in choices)
        if name in runs:
            raise FlowlmError(f"two runs of the grid would both be named '{name}'")
        own = [override for _, each in choices for override in each]
        try:
            runs[name] = Experiment(load_recipe(recipe, [*overrides, *own, f"output={folder / name}"]))
        except FlowlmError as error:
            raise FlowlmError(f"{name}: {error}") from error
    return folder, list(runs.values())
