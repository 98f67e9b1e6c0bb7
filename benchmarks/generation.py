"""Generation for a 16-seed evaluation, against a plain eager loop that encodes the prompts for each seed.

    python benchmarks/generation.py --json results.json

This is the `sampling` part of `flowlm bench`. A CPU takes a canvas of 128, to finish in a minute.
"""

import tempfile

import torch

from figures import parser_for, publish
from flowlm_launch.bench.options import SIZES, BenchOptions
from flowlm_launch.bench.runner import measure_here


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="such as sampler.nfe=64")
    parser.add_argument("--size", choices=SIZES, default="b")
    parser.add_argument("--seeds", type=int, default=16)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        canvas = [] if torch.cuda.is_available() else ["data.canvas=128"]
        options = BenchOptions(args.size, (f"cache.dir={folder}", *canvas, *args.overrides), args.seeds)
        publish(measure_here(options, ["sampling"]), args.json)


if __name__ == "__main__":
    main()
