"""The ELF-REG paper's ablations on the quickstart task, stopped early enough for differences to show.

    python benchmarks/ablation.py --seeds 2 --json results.json

It also tries an adaptive exit: a sample stops once two successive checks decode to the same response.
"""

import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import flowlm
from figures import parser_for, publish
from flowlm.evaluation.tasks import load_task
from flowlm.methods.elf_generator import ElfGenerator
from flowlm_launch import stages
from flowlm_launch.experiment import Experiment
from flowlm_launch.grid import grid_of

CASES = [
    ["baseline", "repa.enabled=false", "reg.enabled=false"],
    ["repa", "reg.enabled=false"],
    ["repa-reg"],
    ["repa-token", "reg.enabled=false", "model.learnable_tokens=1"],
]
SAMPLERS: dict[str, dict[str, Any]] = {
    "full-span": {"early_stop": False},
    "early-stop": {},
    "re-noising": {"renoise": True, "grid": "power"},
}
NFES, HEADLINE_NFE, PROBLEMS = (4, 8, 16, 32), 16, 300
ADAPTIVE = ((8, 2), (16, 2), (32, 4), (32, 8))  # the NFE of the grid, and the calls between checks


class Trial:
    def __init__(self, experiment: Experiment) -> None:
        model = flowlm.load(experiment.folder.model)
        assert isinstance(model, ElfGenerator)
        self.model, self.task = model, load_task(experiment.recipe.eval["main"])
        self.problems = self.task.problems[:PROBLEMS]
        prompts = [model.prompter.prompt_ids(problem.question) for problem in self.problems]
        self.batch = model.encode([problem.id for problem in self.problems], prompts)

    def _accuracy(self, texts: list[str]) -> float:
        return statistics.mean(self.task.judge(list(zip(self.problems, texts, strict=True)))[self.task.rule])

    def accuracy(self, **sampler: Any) -> float:
        made = self.model.sample(self.batch, self.model.sampler_config(sampler), 0)
        return self._accuracy([each.text for each in made])

    def adaptive(self, nfe: int, every: int) -> dict[str, float]:
        """Its accuracy and mean calls, every decoder call counted, and early-stop's at no more calls."""
        config, model = self.model.sampler_config({"nfe": nfe}), self.model
        texts, calls = np.full(len(self.problems), None), np.zeros(len(self.problems))
        is_running, checks = np.ones(len(texts), dtype=bool), 0
        for call, point in enumerate(model.walk(self.batch, config, 0), start=1):
            if call % every == 0 or call == nfe - 1:
                with model.running():
                    canvases = model.sampler.decode(point.prediction, config.guidance)[0]
                now, checks = (
                    np.array([each.text for each in model.read(self.batch, canvases)], dtype=object),
                    checks + 1,
                )
                has_changed = now != texts
                texts[is_running], calls[is_running] = now[is_running], call + checks
                is_running &= has_changed
        fixed = self.accuracy(nfe=int(calls.mean()))
        return {
            "accuracy": self._accuracy(texts.tolist()),
            "calls": calls.mean(),
            "early-stop at that cost": fixed,
        }


def figures_of(case: str, trial: Trial) -> dict[str, float]:
    figures = {case: trial.accuracy(nfe=HEADLINE_NFE)}
    if case == "repa-reg":
        figures["repa-reg, REG removed"] = trial.accuracy(nfe=HEADLINE_NFE, reg=False)
        figures |= {
            f"{name} at {nfe}": trial.accuracy(nfe=nfe, **s) for name, s in SAMPLERS.items() for nfe in NFES
        }
        for nfe, every in ADAPTIVE:
            figures |= {
                f"adaptive {nfe}/{every}: {name}": value for name, value in trial.adaptive(nfe, every).items()
            }
    return figures


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seeds", type=int, default=2, metavar="N")
    parser.add_argument("--steps", type=int, default=700)
    parser.add_argument("--runs", type=Path, metavar="DIR", help="keep the runs here, and reuse those found")
    args = parser.parse_args()
    by_seed: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.runs or Path(scratch)
        overrides = [f"output={folder}", f"cache.dir={folder / 'cache'}", f"train.steps={args.steps}"]
        for experiment in grid_of("quickstart", overrides, CASES, [], range(args.seeds))[1]:
            stages.train(experiment, 1)
            for name, value in figures_of(
                experiment.folder.path.name.split(",")[0], Trial(experiment)
            ).items():
                by_seed.setdefault(name, []).append(value)
    publish(
        {name: {"mean": statistics.mean(values), "by_seed": values} for name, values in by_seed.items()},
        args.json,
    )


if __name__ == "__main__":
    main()
