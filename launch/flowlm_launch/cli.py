"""The `flowlm` command."""

import argparse
import sys
from collections.abc import Sequence

from flowlm.errors import FlowlmError
from flowlm_launch.commands import score, stages

COMMAND_GROUPS = (stages, score)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="flowlm", description="Train, sample and score continuous diffusion language models."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for group in COMMAND_GROUPS:
        group.register(commands)
    args = parser.parse_args(argv)
    try:
        return args.handler(args) or 0
    except FlowlmError as error:
        print(f"flowlm: {error}", file=sys.stderr)
        return 1
