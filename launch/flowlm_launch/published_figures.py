"""The papers' figures that ship with the recipes."""

from functools import cache

from flowlm.config import build
from flowlm.evaluation.report.published import Paper
from flowlm_launch.recipe_files import read_config, shipped


@cache
def published_figures() -> dict[str, Paper]:
    """By the name of the recipe that reproduces them."""
    return {
        name: build(Paper, entry, f"{path.name}: {name}")
        for path in sorted(shipped("configs").glob("published*.yaml"))
        for name, entry in read_config(path, "").items()
    }
