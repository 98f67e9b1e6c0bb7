"""The shape of published figures, and the note of where a run departs from the recipe behind them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flowlm.config import Section
from flowlm.storage import read_manifest, write_manifest

FORMAT, VERSION = "flowlm-paper", 1
DEPARTURES_FILE = "paper.json"


class PublishedScore(Section):
    task: str
    metric: str = "pass@1"
    rule: str | None = None
    sampler: dict[str, Any] = {"early_stop": True, "grid": "logit_normal", "renoise": False}
    percent: dict[int, float]  # by NFE
    seeds: int = 16
    source: str


class PublishedExit(Section):
    nfe: int
    figures: dict[str, float]  # by their keys in analysis.json's trajectory
    source: str


class Paper(Section):
    model: str
    citation: str
    overrides: list[str] = []  # with which the recipe evaluates as the paper did
    caveat: str | None = None
    gpu_hours: float | None = None  # on H200s
    scores: list[PublishedScore]
    trajectory: PublishedExit | None = None


def write_departures(folder: Path, paper: str | None, changes: Mapping[str, tuple[Any, Any]]) -> None:
    """`changes` holds the paper recipe's value, then the run's, by key."""
    if paper is None:
        (folder / DEPARTURES_FILE).unlink(missing_ok=True)
    else:
        write_manifest(folder / DEPARTURES_FILE, FORMAT, VERSION, {"paper": paper, "changes": changes})


def read_departures(folder: Path) -> dict[str, Any] | None:
    path = folder / DEPARTURES_FILE
    return read_manifest(path, FORMAT, VERSION) if path.exists() else None
