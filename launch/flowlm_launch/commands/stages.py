"""`run` and its single stages."""

import argparse


def register(commands: argparse._SubParsersAction) -> None:
    pass
