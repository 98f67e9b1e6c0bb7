"""Our training step against the papers' step done plainly, at ELF-REG's true shapes with random weights.

    python benchmarks/train_step.py --json results.json

These are the `training` and `plain` parts of `flowlm bench`. The rates leave the optimizer out.
"""

import tempfile

from figures import parser_for, publish
from flowlm_launch.bench.options import SIZES, BenchOptions
from flowlm_launch.bench.runner import measure_apart


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("overrides", metavar="key=value", nargs="*")
    parser.add_argument("--size", choices=SIZES, default="b")
    parser.add_argument("--precision", choices=["auto", "bf16", "fp32"], default="auto")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        overrides = f"cache.dir={folder}", f"train.precision={args.precision}", *args.overrides
        results = measure_apart(BenchOptions(args.size, overrides), ["training", "plain"], ranks=1)
    training, plain = results["training"], results["plain"]
    fast = {
        **{key: training[f"{key}_without_optimizer"] for key in ("rows_per_s", "rows_per_cpu_s")},
        **{key: training[key] for key in ("tflop_per_row", "peak_gb", "micro_batch", "optimizer_seconds")},
        "breakdown_seconds": training["breakdown_seconds"],
    }
    figures = {
        **{key: results[key] for key in ("size", "device", "precision")},
        "fast": fast,
        "plain": plain,
        "speed_up": results["speed_up"],
        "speed_up_by_cpu_time": fast["rows_per_cpu_s"] / plain["rows_per_cpu_s"],
    }
    publish(figures, args.json)


if __name__ == "__main__":
    main()
