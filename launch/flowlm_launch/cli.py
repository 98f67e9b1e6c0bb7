"""The `flowlm` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from flowlm.errors import FlowlmError
from flowlm.progress import say
from flowlm.stopping import STOPPED_EXIT_CODE, Stopped
from flowlm_launch.commands import bench, cluster, grid, models, plan, report, score, stages
from flowlm_launch.launchers import adopt_launcher_environment, rank_and_count

COMMAND_GROUPS = (stages, grid, plan, bench, cluster, models, score, report)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="flowlm", description="Train, sample and score continuous diffusion language models."
    )
    # The deepspeed launcher puts this before the command; the environment says the same.
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for group in COMMAND_GROUPS:
        group.register(commands)
    args, extra = parser.parse_known_args(argv)
    # argparse stops collecting positionals at the first option.
    if hasattr(args, "overrides") and all("=" in word and not word.startswith("-") for word in extra):
        args.overrides += extra
    elif extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    adopt_launcher_environment()
    # On a CPU, faulting in each large tensor 4 kB at a time can take a third of a step.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        return args.handler(args) or 0
    except Stopped as stop:
        if str(stop):
            say(f"flowlm: {stop}")
        return STOPPED_EXIT_CODE
    except (FlowlmError, OSError) as error:
        if str(error):
            print(f"flowlm: {error}", file=sys.stderr, flush=True)
        if rank_and_count()[1] > 1:
            os._exit(1)  # an orderly exit would wait for the other ranks
        return 1
    except KeyboardInterrupt:
        return 130
