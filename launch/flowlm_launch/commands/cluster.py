"""`submit` and `status`."""

import argparse
from pathlib import Path

from flowlm_launch.commands.stages import experiment_of, recipe_command


def register(commands: argparse._SubParsersAction) -> None:
    submit = recipe_command(commands, "submit", "queue the unfinished stages as Slurm jobs", _submit)
    submit.add_argument(
        "--cluster", metavar="NAME", required=True, help="a shipped cluster, such as h200, or a YAML file"
    )
    submit.add_argument("--nodes", type=int, metavar="N", help="nodes to train on (default: the cluster's)")
    submit.add_argument("--dry-run", action="store_true", help="print the scripts and queue nothing")

    status = commands.add_parser(
        "status", help="show a run's jobs, step and ETA", description="Show a run's jobs, step and ETA."
    )
    status.set_defaults(handler=_status)
    status.add_argument("run", metavar="RUN", type=Path, help="the run's output folder")


def _submit(args: argparse.Namespace) -> None:
    from flowlm_launch.cluster.settings import load_cluster

    cluster = load_cluster(args.cluster, args.nodes)

    from flowlm_launch.cluster.submission import print_scripts, submit

    (print_scripts if args.dry_run else submit)(experiment_of(args), cluster)


def _status(args: argparse.Namespace) -> None:
    from flowlm_launch.cluster.status import print_status

    print_status(args.run.expanduser())
