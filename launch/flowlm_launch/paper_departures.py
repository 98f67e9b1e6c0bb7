"""Where a run departs from the paper recipe whose published numbers the report sets beside it."""

from typing import Any

from flowlm.config import flatten
from flowlm.evaluation.report.published import write_departures
from flowlm.evaluation.runner import Evaluation
from flowlm_launch.builders.recipe import Recipe
from flowlm_launch.experiment import Experiment
from flowlm_launch.published_figures import published_figures
from flowlm_launch.recipe import load_recipe

# These add scores or change their cost, and leave the headline's meaning alone.
_INCIDENTAL_TO_SCORES: Any = {"sweep", "analysis", "batch", "compile", "sandbox"}


def _training_settings(recipe: Recipe) -> dict[str, Any]:
    include: Any = {"data": True, "encoder": {"model"}, "teacher": {"model"}}
    include["train"] = {"steps", "epochs", "precision"}
    return recipe.defining_settings() | flatten(recipe.model_dump(include=include))


def _scoring_settings(recipe: Recipe, name: str) -> dict[str, Any]:
    own = recipe.eval[name].model_dump(exclude=_INCIDENTAL_TO_SCORES) if name in recipe.eval else None
    return flatten({"sampler": recipe.sampler.model_dump(), "eval": {name: own}})


def record_departures(experiment: Experiment, evaluation: Evaluation) -> None:
    """Noted beside the scores, because resolving a recipe's defaults needs torch and the report has none."""
    recipe, saved = experiment.recipe, experiment.folder.config
    if recipe.paper is None:
        return write_departures(evaluation.out, None, {})
    paper = load_recipe(recipe.paper, published_figures()[recipe.paper].overrides)
    ours, theirs = (_scoring_settings(each, evaluation.name) for each in (recipe, paper))
    if saved.exists():  # what was trained, whatever this command's overrides are
        ours |= _training_settings(load_recipe(str(saved)))
        theirs |= _training_settings(paper)
    changes = {
        key: (theirs.get(key), ours.get(key)) for key in theirs | ours if theirs.get(key) != ours.get(key)
    }
    return write_departures(evaluation.out, recipe.paper, changes)
