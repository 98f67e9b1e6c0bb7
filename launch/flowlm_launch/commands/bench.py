"""`bench`."""

import argparse
from pathlib import Path

from flowlm_launch.bench.options import PARTS, SIZES, BenchOptions


def register(commands: argparse._SubParsersAction) -> None:
    bench = commands.add_parser(
        "bench",
        help="measure this machine's speed, with no download",
        description="Check and time training, caching and sampling at ELF-REG's shapes, with random weights.",
    )
    bench.set_defaults(handler=_bench)
    bench.add_argument("overrides", metavar="key=value", nargs="*", help="changes to the GSM8K recipe")
    bench.add_argument("--size", choices=SIZES, help="of the model (default: l on a GPU, b on a CPU)")
    bench.add_argument("--only", choices=PARTS, action="append", help="just this part; may be repeated")
    bench.add_argument("--ranks", type=int, metavar="N", help="to train on (default: one for each GPU)")
    bench.add_argument("--seeds", type=int, metavar="N", help="to sample (default: 16 on a GPU, 1 on a CPU)")
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    bench.add_argument("--no-record", action="store_true", help="do not keep the figures for `plan`")


def _bench(args: argparse.Namespace) -> None:
    from flowlm_launch.bench.runner import bench

    options = BenchOptions(args.size, tuple(args.overrides), args.seeds)
    bench(options, args.only or PARTS, args.ranks, args.json, record=not args.no_record)
