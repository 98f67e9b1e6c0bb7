"""LangFlow's likelihood bound against an exact entropy, and against a unigram model on real text.

    python benchmarks/langflow_bounds.py TRAIN.txt VALID.txt --json results.json

All figures are in nats a token, frame tokens included.
"""

import tempfile
from pathlib import Path

import numpy as np

from figures import parser_for, publish
from flowlm.data.markov import markov_entropy
from flowlm.data.tokens import TokenSplit
from flowlm_launch import stages
from flowlm_launch.eval_stage import find_subject, likelihoods
from flowlm_launch.experiment import Experiment
from flowlm_launch.recipe import load_recipe

_SMOOTHING = (0.01, 0.03, 0.1, 0.3, 1.0)


def _unigram(train: TokenSplit, held_out: np.ndarray) -> float:
    """Add-k smoothing with the best k for these very rows. The frame is given to it for nothing."""
    counts = np.bincount(
        train.read(np.arange(len(train))).ids[:, 1:-1].ravel(), minlength=train.vocabulary.size
    )
    inner = held_out[:, 1:-1]
    return min(-np.log((counts + k) / (counts + k).sum())[inner].sum() / held_out.size for k in _SMOOTHING)


def measure(recipe: str, output: Path, overrides: list[str]) -> dict[str, float]:
    """A run that is already in `output` is not trained again."""
    experiment = Experiment(
        load_recipe(recipe, [f"output={output}", f"cache.dir={output.parent / 'cache'}", *overrides])
    )
    stages.train(experiment, 1)
    (likelihood,) = likelihoods(experiment, find_subject(experiment))
    likelihood.generate()
    scores, splits = likelihood.score(), experiment.tokens.splits
    curve = scores["loss_by_gamma"]
    return {
        "bound": scores["metrics"]["nats_per_token"],
        "standard_error": scores["standard_error"]["nats_per_token"],
        "unigram": _unigram(
            splits["train"], splits["validation"].read(np.array(likelihood.row_ids, dtype=int)).ids
        ),
        "largest_misfit_of_schedule": np.abs(np.subtract(curve["measured"], curve["fitted"])).max(),
        "largest_loss": max(curve["measured"]),
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("train", type=Path, metavar="TRAIN.txt")
    parser.add_argument("valid", type=Path, metavar="VALID.txt")
    parser.add_argument("--runs", type=Path, metavar="DIR", help="keep the runs here, and reuse those found")
    args = parser.parse_args()
    files = {"data.train": args.train, "data.validation.source": args.valid}
    text = [
        override for key, path in files.items() for override in (f"{key}.path={path}", f"{key}.name=null")
    ]
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.runs or Path(scratch)
        figures = {
            "markov": {"exact": markov_entropy() / 16, **measure("langflow-markov", folder / "markov", [])},
            "text": measure("langflow-small", folder / "text", text),
            "text_without_self_conditioning": measure(
                "langflow-small", folder / "text-off", [*text, "objective.self_cond_prob=0"]
            ),
        }
    publish(figures, args.json)


if __name__ == "__main__":
    main()
