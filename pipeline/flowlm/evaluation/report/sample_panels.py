"""The first few questions of each evaluation, with every run's response."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from flowlm.evaluation.report.panels import Panel, Response, Samples
from flowlm.evaluation.report.runs import Run, json_lines
from flowlm.evaluation.report.score_panels import by_evaluation

_SHOWN_PROBLEMS = 8
_SHOWN_CHARACTERS = 6000


def _clipped(text: object) -> str:
    whole = str(text).strip()
    return whole if len(whole) <= _SHOWN_CHARACTERS else whole[:_SHOWN_CHARACTERS] + " …"


def samples(runs: Sequence[Run]) -> Iterator[Panel]:
    for title, group in by_evaluation(runs).items():
        responses: dict[tuple[str, str], list[Response]] = {}
        for run, evaluated in group:
            # Both files list each problem's seeds together, though not in the same order.
            rows = _SHOWN_PROBLEMS * len(evaluated.scores.get("seeds") or [0])
            verdicts = islice(json_lines(evaluated.folder / "verdicts.jsonl"), rows)
            is_correct = {(row["id"], row["seed"]): row["correct"] for row in verdicts}
            first_seeds: dict[Any, dict[str, Any]] = {}
            for row in islice(json_lines(evaluated.folder / "samples.jsonl"), rows):
                first_seeds.setdefault(row.get("id"), row)
            for name, row in first_seeds.items():
                response = Response(run, _clipped(row["response"]), is_correct.get((name, row.get("seed"))))
                responses.setdefault((name, _clipped(row.get("question", ""))), []).append(response)
        questions = [(question, answers) for (_, question), answers in responses.items()]
        yield Samples(title, questions, "The first problems, with the first seed.")
