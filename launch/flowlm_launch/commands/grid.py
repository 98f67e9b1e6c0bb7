"""`grid`: one recipe under several settings and seeds."""

import argparse
import shlex
from typing import Any

from flowlm_launch.commands.report import report
from flowlm_launch.commands.stages import recipe_command


def register(commands: argparse._SubParsersAction) -> None:
    grid = recipe_command(
        commands, "grid", "run a recipe under several settings and seeds, and compare them", _grid
    )
    repeatable: dict[str, Any] = {"nargs": "+", "action": "append", "default": []}
    grid.add_argument("--case", metavar=("NAME", "key=value"), help="a named set of overrides", **repeatable)
    grid.add_argument("--vary", metavar=("KEY", "VALUE"), help="a key and its values", **repeatable)
    grid.add_argument("--seeds", metavar="N", type=int, nargs="+", default=[], help="training seeds")
    where = grid.add_mutually_exclusive_group()
    where.add_argument("--ranks", type=int, metavar="N", help="processes for each run on this machine")
    where.add_argument("--cluster", metavar="NAME", help="submit each run to this Slurm cluster")
    grid.add_argument(
        "--dry-run", action="store_true", help="list the runs, or with --cluster print their scripts"
    )


def _grid(args: argparse.Namespace) -> None:
    from flowlm_launch import stages
    from flowlm_launch.cluster.settings import load_cluster
    from flowlm_launch.cluster.submission import print_scripts, submit
    from flowlm_launch.grid import grid_of

    cluster = args.cluster and load_cluster(args.cluster, None)
    folder, runs = grid_of(args.recipe, args.overrides, args.case, args.vary, args.seeds)
    for run in runs:  # a mistake in the last run must not wait for the first to finish
        run.check_resume()
        run.check_evaluations()
        run.check()
    for run in runs:
        print(f"== {run.folder.path}", flush=True)
        if cluster:
            (print_scripts if args.dry_run else submit)(run, cluster)
        elif not args.dry_run:
            stages.run(run, args.ranks)
    outputs, page = [run.folder.path for run in runs], folder / "report.html"
    if cluster or args.dry_run:
        print("To compare them:", shlex.join(["flowlm", "report", *map(str, outputs), f"--out={page}"]))
    else:
        report(outputs, page)
