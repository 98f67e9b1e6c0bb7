"""Reading samples.jsonl, and making sure that it answers every problem once per seed."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flowlm.data.table_files import read_file
from flowlm.errors import FlowlmError, suggest
from flowlm.evaluation.tasks.base import id_text


@dataclass(frozen=True)
class Sample:
    id: str
    response: str
    seed: int


def arrange(samples: Sequence[Sample], ids: Sequence[str]) -> list[list[Sample]]:
    """The samples as [problems, seeds], with seeds ascending. Any gap or surplus is an error."""
    if not samples:
        raise FlowlmError("there are no samples")
    # Row numbers may stand for ids, unless ids are numbers themselves.
    names = {} if any(name.isdigit() for name in ids) else {str(row): name for row, name in enumerate(ids)}
    names |= {name: name for name in ids}
    found: dict[tuple[str, int], Sample] = {}
    for sample in samples:
        if sample.id not in names:
            raise FlowlmError(
                f"unknown id '{sample.id}'; the {len(ids)} problems run from '{ids[0]}' to '{ids[-1]}'"
            )
        key = names[sample.id], sample.seed
        if key in found:
            raise FlowlmError(f"id '{sample.id}' has two samples for seed {sample.seed}")
        found[key] = Sample(key[0], sample.response, sample.seed)
    seeds = sorted({sample.seed for sample in samples})
    if missing := len(ids) * len(seeds) - len(found):
        name, seed = next((name, seed) for name in ids for seed in seeds if (name, seed) not in found)
        raise FlowlmError(
            f"{missing} of {len(ids) * len(seeds)} samples are missing ({len(ids)} problems x "
            f"{len(seeds)} seeds), the first for id '{name}', seed {seed}"
        )
    return [[found[name, seed] for seed in seeds] for name in ids]


def read_samples(path: Path) -> list[Sample]:
    """In a file without seeds, an id's first row counts as seed 0, its second as seed 1, and so on."""
    samples: list[Sample] = []
    unseeded: Counter[str] = Counter()
    for place, row in read_file(path, header=None, separator=None):
        for key in ("id", "response"):
            if key not in row:
                raise FlowlmError(f"{place}: no key '{key}'; {suggest(key, row)}")
            if type(row[key]) not in (str, int):
                raise FlowlmError(f"{place}: '{key}' must be a text or a number, not {row[key]!r:.40}")
        name, seed = id_text(row["id"]), row.get("seed")
        if samples and (seed is None) != bool(unseeded):
            raise FlowlmError(f"{place}: some rows have a 'seed' and others do not")
        if seed is None:
            seed = unseeded[name]
            unseeded[name] += 1
        elif not re.fullmatch(r"-?[0-9]{1,30}", id_text(seed)):
            raise FlowlmError(f"{place}: 'seed' must be a whole number, not {seed!r:.40}")
        samples.append(Sample(name, str(row["response"]), int(id_text(seed))))
    return samples
