"""From per-sample records to analysis.json. Needs no model, and does not import torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowlm.evaluation.tasks import Task
from flowlm.storage import read_manifest, write_manifest

FORMAT, VERSION = "flowlm-analysis", 1
ANALYSIS_FILE = "analysis.json"
POSITION_BINS = 10

Records = Sequence[Mapping[str, Any]]


def read_analysis(folder: Path) -> dict[str, Any]:
    return read_manifest(folder / ANALYSIS_FILE, FORMAT, VERSION)


def write_analysis(folder: Path, analysis: dict[str, Any]) -> None:
    write_manifest(folder / ANALYSIS_FILE, FORMAT, VERSION, analysis)


def _column(records: Records, key: str) -> np.ndarray:
    return np.array([record[key] for record in records])


def _correct(task: Task, records: Records) -> np.ndarray:
    """[samples, exits or times]. A response that recurs is judged once, since judging may run a program."""
    problems = {problem.id: problem for problem in task.problems}
    distinct = list(dict.fromkeys((record["id"], text) for record in records for text in record["response"]))
    verdicts = task.judge([(problems[name], text) for name, text in distinct])[task.rule]
    is_right = dict(zip(distinct, verdicts, strict=True))
    return np.array([[is_right[record["id"], text] for text in record["response"]] for record in records])


def _answer_agreement(task: Task, records: Records) -> list[float] | None:
    """Two responses without an answer agree, so that the endpoint agrees with itself."""
    if task.runs_code:
        return None
    answer = {text: task.extract(text) for text in {t for record in records for t in record["response"]}}
    same = [[answer[text] == answer[r["response"][-1]] for text in r["response"]] for r in records]
    return np.mean(same, axis=0).tolist()


def _settling(records: Records, exits: Sequence[int]) -> dict[str, Any]:
    """Tokens are binned by where their centre lies in their response. Empty bins are left out."""
    counts = np.zeros((POSITION_BINS, len(exits)))  # of tokens, by the exit at which they settle
    for record in records:
        length = len(record["settles"])
        np.add.at(counts, ((2 * np.arange(length) + 1) * POSITION_BINS // (2 * length), record["settles"]), 1)
    filled = np.flatnonzero(counts.sum(1))
    shares = counts[filled] / counts[filled].sum(1, keepdims=True)
    return {
        "position": ((filled + 0.5) / POSITION_BINS).tolist(),
        "mean_nfe": (shares @ np.array(exits)).tolist(),
        "settled_by_exit": shares.cumsum(1).tolist(),
    }


def summarize_trajectory(task: Task, records: Records, exits: Sequence[int]) -> dict[str, Any]:
    """Lists run over the exits, the last of which is the endpoint. Flips go from an exit to the endpoint."""
    correct = _correct(task, records)
    at_end = correct[:, -1:]
    quartiles = np.quantile(_column(records, "margin"), [0.25, 0.5, 0.75], axis=0).tolist()
    return {
        "samples": len(records),
        "nfe": list(exits),
        "t": _column(records, "t").mean(0).tolist(),
        "accuracy": correct.mean(0).tolist(),
        "response_agreement": _column(records, "same_tokens").mean(0).tolist(),
        "answer_agreement": _answer_agreement(task, records),
        "incorrect_to_correct": (~correct & at_end).sum(0).tolist(),
        "correct_to_incorrect": (correct & ~at_end).sum(0).tolist(),
        "text_error": _column(records, "text_error").mean(0).tolist(),
        "reg_error": _column(records, "reg_error").mean(0).tolist() or None,
        **dict(zip(("margin_q1", "margin_median", "margin_q3"), quartiles, strict=True)),
        "settling": _settling(records, exits),
    }


def summarize_recovery(task: Task, records: Records, times: Sequence[float]) -> dict[str, Any]:
    tokens_right = _column(records, "tokens_right")
    return {
        "samples": len(records),
        "t": list(times),
        "accuracy": _correct(task, records).mean(0).tolist(),
        "token_accuracy": tokens_right.mean(0).tolist(),
        "whole_response": (tokens_right == 1).mean(0).tolist(),
    }
