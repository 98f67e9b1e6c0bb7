"""`plan`."""

import argparse
import json
from pathlib import Path

from flowlm.storage import write_text
from flowlm_launch.commands.stages import experiment_of, recipe_command


def register(commands: argparse._SubParsersAction) -> None:
    plan = recipe_command(commands, "plan", "predict steps, cache size, memory and GPU-hours", _plan)
    plan.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")


def _plan(args: argparse.Namespace) -> None:
    from flowlm_launch.plan.forecast import forecast
    from flowlm_launch.plan.text import plan_lines

    experiment = experiment_of(args)
    experiment.check()
    plan = forecast(experiment)
    print(*plan_lines(plan), sep="\n")
    if args.json:
        write_text(args.json, json.dumps(plan, indent=1) + "\n")
