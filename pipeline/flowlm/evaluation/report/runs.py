"""What a run's folder holds so far. Any part may be missing, and training may still be writing to it."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from flowlm.errors import FlowlmError, first_line
from flowlm.evaluation.analysis.summary import ANALYSIS_FILE, read_analysis
from flowlm.evaluation.report.published import Paper, read_departures
from flowlm.evaluation.scoring import read_scores
from flowlm.run_folder import RunFolder


def json_lines(path: Path) -> Iterator[dict[str, Any]]:
    """None if the file is missing. A last line that is still being written is left out."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if not line.endswith(b"\n"):
                return
            try:
                row = json.loads(line.decode())
            except ValueError:
                row = None
            if not isinstance(row, dict):
                raise FlowlmError(f"{path} line {number} is not a JSON object")
            yield row


@dataclass(frozen=True)
class Evaluated:
    """One folder eval/NAME."""

    folder: Path
    scores: dict[str, Any]  # at the evaluation's own settings
    variants: list[dict[str, Any]]  # those scores, then the sweep's
    analysis: dict[str, Any] | None
    departures: dict[str, Any] | None

    @classmethod
    def read(cls, folder: Path) -> "Evaluated":
        scores = read_scores(folder)
        sweep = [read_scores(path.parent) for path in sorted(folder.glob("*/scores.json"))]
        analysis = read_analysis(folder) if (folder / ANALYSIS_FILE).exists() else None

        def is_current(result: dict[str, Any]) -> bool:
            """A folder keeps what an earlier sweep made of other weights or problems."""
            weights = all(
                result["settings"].get(k) == scores["settings"].get(k) for k in ("run", "step", "basis")
            )
            return weights and all(
                result.get(k, scores.get(k)) == scores.get(k) for k in ("task", "problems")
            )

        analysis = analysis if analysis and is_current(analysis) else None
        return cls(folder, scores, [scores, *filter(is_current, sweep)], analysis, read_departures(folder))


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    name: str
    index: int  # its place on the page, which gives its colour
    is_alone: bool  # on the page
    papers: Mapping[str, Paper]  # all that are known, by recipe

    @cached_property
    def config(self) -> dict[str, Any]:
        path = self.folder.config
        try:
            config = yaml.safe_load(path.read_bytes()) if path.exists() else {}
        except yaml.YAMLError as error:
            raise FlowlmError(f"cannot read {path}: {first_line(error)}") from error
        if not isinstance(config, dict):
            raise FlowlmError(f"{path} must hold a mapping of keys to values")
        return config

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        return list(json_lines(self.folder.metrics))

    @cached_property
    def metric_names(self) -> list[str]:
        return list(
            dict.fromkeys(name for names in dict.fromkeys(map(tuple, self.records)) for name in names)
        )

    def metric(self, name: str, against: str = "step") -> tuple[np.ndarray, np.ndarray]:
        """The logged values of `against` and of `name`, wherever both are finite."""
        records = self.records if name in self.metric_names else []
        x, y = (np.array([record.get(key) for record in records], dtype=float) for key in (against, name))
        finite = np.isfinite(x) & np.isfinite(y)
        return x[finite], y[finite]

    @cached_property
    def evaluations(self) -> dict[str, Evaluated]:
        folders = [path.parent for path in self.folder.evaluations.glob("*/scores.json")]
        return {f.name: Evaluated.read(f) for f in sorted(folders, key=lambda f: (f.name != "main", f.name))}

    @cached_property
    def scores_over_time(self) -> dict[str, list[dict[str, Any]]]:
        """By evaluation: the scores that `flowlm eval --step` gave checkpoints, then the final model's."""
        found: dict[str, list[dict[str, Any]]] = {}
        for path in sorted(self.folder.path.glob("eval-step-*/*/scores.json")):
            found.setdefault(path.parent.name, []).append(read_scores(path.parent))
        for name, evaluated in self.evaluations.items():
            found.setdefault(name, []).append(evaluated.scores)
        return found

    @cached_property
    def paper(self) -> str | None:
        """The recipe whose published figures go beside this run's."""
        noted = (each.departures["paper"] for each in self.evaluations.values() if each.departures)
        return next(noted, self.config.get("paper"))

    @property
    def published(self) -> Paper | None:
        return self.papers.get(self.paper or "")


def open_runs(paths: Sequence[Path], papers: Mapping[str, Paper]) -> list[Run]:
    """Each is named by as much of its path as tells it from the others."""
    for path in paths:
        folder = RunFolder(path)
        if not path.is_dir():
            raise FlowlmError(f"no such folder: {path}")
        if not any(part.exists() for part in (folder.config, folder.metrics, folder.evaluations)):
            raise FlowlmError(f"{path} is not a run's output: it has no config.yaml, metrics.jsonl or eval/")
    distinct = list(dict.fromkeys(path.resolve() for path in paths))
    names = [path.name for path in distinct]
    if len(set(names)) < len(names):
        names = [str(path.relative_to(os.path.commonpath(distinct))) for path in distinct]
    return [
        Run(RunFolder(path), names[index], index, len(names) == 1, papers)
        for index, path in enumerate(distinct)
    ]
