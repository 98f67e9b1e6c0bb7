"""Generating for a benchmark: batched, spread over workers, and resumable."""

import json
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from flowlm.errors import FlowlmError
from flowlm.evaluation.tasks import Problem
from flowlm.methods.generator import Generator, SamplerSettings
from flowlm.methods.prompting import Prompter
from flowlm.progress import progress
from flowlm.storage import write_text


class SampleLog:
    """The samples of one model, sampler and task. Each process appends to a file of its own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._own = folder / f"{uuid.uuid4().hex}.jsonl"

    def read(self) -> dict[tuple[str, int], dict[str, Any]]:
        # A kill may leave a last line without its end; that sample is made again.
        lines = (
            line
            for file in sorted(self._folder.glob("*.jsonl"))
            for line in file.read_bytes().split(b"\n")[:-1]
        )
        rows = (json.loads(line) for line in lines if b"\0" not in line)
        return {(row["id"], row["seed"]): row for row in rows}

    def add(self, rows: Iterable[dict[str, Any]]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._own.open("a", encoding="utf-8") as file:
            file.write("".join(json.dumps(row) + "\n" for row in rows))

    def write_samples(self, path: Path, problems: Sequence[Problem], seeds: Sequence[int]) -> None:
        made = self.read()
        rows = ({**made[p.id, seed], "question": p.question} for p in problems for seed in seeds)
        write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def fit_prompts(prompter: Prompter, problems: Sequence[Problem], cut_at: int | None) -> dict[str, list[int]]:
    """Each problem's prompt by id. One that does not fit is an error, unless `cut_at` is given."""
    prompts = {}
    for problem in problems:
        for question in (problem.question, *problem.shorter_questions):
            ids = prompter.prompt_ids(question)
            if len(ids) <= (prompter.layout.max_prompt_tokens or prompter.layout.canvas - 1):
                break
        prompts[problem.id] = ids[:cut_at]
        try:
            prompter.check(f"the prompt of problem {problem.id}", prompts[problem.id])
        except FlowlmError as error:
            raise FlowlmError(f"{error}; the evaluation's cut_prompts_at would cut it") from None
    return prompts


def even_batches(ids: list[str], largest: int) -> list[list[str]]:
    """Batches of nearly one size: at most two shapes to compile, and no small remainder."""
    count = -(-len(ids) // largest)
    return [ids[index::count] for index in range(count)]


def generate_missing(
    load_generator: Callable[[], Generator],
    prompts: dict[str, list[int]],
    logs: dict[SamplerSettings, SampleLog],
    seeds: Sequence[int],
    batch_size: int,
    worker: int = 0,
    workers: int = 1,
) -> None:
    """Make this worker's share of the samples that the logs lack. Each prompt is encoded once."""
    batches = even_batches(list(prompts)[worker::workers], batch_size)
    done = {config: set(log.read()) for config, log in logs.items()}
    work = [
        (ids, [(c, seed) for c in logs for seed in seeds if any((i, seed) not in done[c] for i in ids)])
        for ids in batches
    ]
    if not (total := sum(len(ids) * len(runs) for ids, runs in work)):
        return
    generator = load_generator()
    with progress(label="generate", unit="sample", total=total) as bar:
        for ids, runs in work:
            if not runs:
                continue
            batch = generator.encode(ids, [prompts[i] for i in ids])
            for config, seed in runs:
                logs[config].add(
                    {
                        "id": i,
                        "seed": seed,
                        "response": made.text,
                        "tokens": len(made.ids),
                        "ended": made.ended,
                        "calls": made.calls,
                        "positions": made.positions,
                    }
                    for i, made in zip(ids, generator.sample(batch, config, seed), strict=True)
                    if (i, seed) not in done[config]
                )
                bar.update(len(ids))
