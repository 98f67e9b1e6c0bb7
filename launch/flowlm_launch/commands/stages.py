"""`run` and its single stages."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flowlm_launch.experiment import Experiment
    from flowlm_launch.stages import Share


def recipe_command(
    commands: argparse._SubParsersAction,
    name: str,
    summary: str,
    handler: Callable[[argparse.Namespace], int | None],
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.set_defaults(handler=handler)
    parser.add_argument("recipe", metavar="RECIPE", help="a shipped recipe, such as smoke, or a YAML file")
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="changes to the recipe")
    return parser


def experiment_of(args: argparse.Namespace) -> "Experiment":
    from flowlm_launch.experiment import Experiment
    from flowlm_launch.recipe import load_recipe

    return Experiment(load_recipe(args.recipe, args.overrides))


def register(commands: argparse._SubParsersAction) -> None:
    run = recipe_command(commands, "run", "do every stage on this machine, or continue", _run)
    prepare = recipe_command(commands, "prepare", "turn the corpus into token shards", _prepare)
    cache = recipe_command(commands, "cache", "store the frozen models' states", _cache)
    verify = recipe_command(commands, "verify", "read the whole cache and name bad shards", _verify)
    train = recipe_command(commands, "train", "train, or resume training", _train)
    evaluate = recipe_command(commands, "eval", "generate for the recipe's benchmarks and score them", _eval)

    for parser in (run, cache, train, evaluate):
        parser.add_argument(
            "--ranks", type=int, metavar="N", help="processes to start (default: one for each GPU)"
        )
    for parser in (cache, verify, evaluate):
        parser.add_argument("--task", type=int, metavar="I", help="do only share I of a job array, from 0")
        parser.add_argument("--tasks", type=int, metavar="N", help="the number of shares")
    prepare.add_argument("--check-prompts", action="store_true", help="also see that eval prompts will fit")
    train.add_argument("--local_rank", help=argparse.SUPPRESS)
    evaluate.add_argument("--only", metavar="NAME", action="append", default=[], help="just this evaluation")
    weights = evaluate.add_mutually_exclusive_group()
    weights.add_argument("--model", help="evaluate this folder or Hub id, and not the recipe's own run")
    weights.add_argument("--step", type=int, metavar="N", help="evaluate the run's checkpoint at this step")


def _share(args: argparse.Namespace) -> "Share | None":
    from flowlm.errors import FlowlmError
    from flowlm_launch.stages import Share

    if args.task is None and args.tasks is None:
        return None
    if args.task is None or args.tasks is None or not 0 <= args.task < args.tasks:
        raise FlowlmError("--task I goes with --tasks N, and I runs from 0 to N - 1")
    return Share(args.task, args.tasks)


def _run(args: argparse.Namespace) -> None:
    from flowlm_launch import stages

    stages.run(experiment_of(args), args.ranks)


def _prepare(args: argparse.Namespace) -> None:
    from flowlm_launch import stages

    experiment = experiment_of(args)
    experiment.check()
    stages.prepare(experiment)
    if args.check_prompts:
        experiment.check_prompts()


def _cache(args: argparse.Namespace) -> None:
    from flowlm_launch import stages

    share, experiment = _share(args), experiment_of(args)
    experiment.check()
    stages.cache(experiment, args.ranks, share)


def _verify(args: argparse.Namespace) -> None:
    from flowlm_launch import stages

    stages.verify(experiment_of(args), _share(args))


def _train(args: argparse.Namespace) -> None:
    from flowlm_launch import stages

    experiment = experiment_of(args)
    experiment.check_resume()
    experiment.check()
    stages.train(experiment, args.ranks)


def _eval(args: argparse.Namespace) -> None:
    from flowlm_launch import stages

    stages.evaluate(experiment_of(args), args.ranks, _share(args), args.only, args.model, args.step)
