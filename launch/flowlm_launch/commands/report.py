"""`report`: one HTML page of curves, scores, analyses and samples."""

import argparse
from collections.abc import Sequence
from pathlib import Path


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "report",
        help="compare runs on one HTML page",
        description="Write one self-contained page of curves, scores, analyses and samples.",
    )
    parser.set_defaults(handler=lambda args: report(args.runs, args.out))
    parser.add_argument("runs", metavar="RUN", type=Path, nargs="+", help="an output folder, finished or not")
    parser.add_argument(
        "--out", metavar="FILE", type=Path, help="default: RUN/report.html, or ./report.html for several runs"
    )


def report(runs: Sequence[Path], out: Path | None = None) -> None:
    from flowlm.evaluation.report.page import write_report
    from flowlm_launch.published_figures import published_figures

    print(f"Report: {write_report(runs, published_figures(), out)}", flush=True)
