"""Loading a recipe by name or path, with overrides."""

from collections.abc import Sequence
from pathlib import Path

from flowlm.config import build
from flowlm.errors import FlowlmError, suggest
from flowlm_launch.builders import BUILDERS
from flowlm_launch.builders.recipe import Recipe
from flowlm_launch.recipe_files import apply_overrides, find_config, read_config


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """`name` is a shipped recipe or a YAML file. Relative paths in it start from the working folder."""
    path = find_config(name, "recipes")
    values = {"output": f"runs/{path.stem}", **read_config(path, "recipes")}
    methods = [
        values.get("method", "elf"),
        *(o.removeprefix("method=") for o in overrides if o.startswith("method=")),
    ]
    if (method := str(methods[-1])) not in BUILDERS:
        raise FlowlmError(f"unknown method '{method}'; {suggest(method, BUILDERS)}")
    schema = BUILDERS[method].RECIPE
    apply_overrides(values, overrides, schema)
    recipe = build(schema, values)
    cache = recipe.cache.model_copy(update={"dir": _absolute(recipe.cache.dir)})
    return recipe.model_copy(update={"output": _absolute(recipe.output), "cache": cache})


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
