"""What becomes of each row once the whole corpus is known: dropped, held out, or trained on how often."""

import numpy as np

from flowlm.errors import FlowlmError
from flowlm.randomness import derive_rng
from flowlm_prep.groups import choose_validation_groups
from flowlm_prep.questions import Questions
from flowlm_prep.report import Tally
from flowlm_prep.settings import DataConfig


def _is_first(keys: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Which of the rows marked in `among` are the first there with their key."""
    rows = np.flatnonzero(among)
    is_first = np.zeros_like(among)
    is_first[rows[np.unique(keys[rows], return_index=True)[1]]] = True
    return is_first


def select_rows(
    config: DataConfig, questions: Questions, question: np.ndarray, source: np.ndarray, tallies: list[Tally]
) -> dict[str, np.ndarray]:
    """For each split, how many copies of each row it gets. `question` and `source` number each row's."""
    is_kept = np.ones(len(question), dtype=bool)

    def remove(is_removed: np.ndarray, reason: str, *, unfit: bool) -> None:
        counts = np.bincount(source[is_kept & is_removed], minlength=len(tallies))
        for tally, count in zip(tallies, counts.tolist(), strict=True):
            if count:
                (tally.dropped if unfit else tally.set_aside)[reason] += count
        is_kept[is_removed] = False

    group_of_question = questions.groups()
    group = group_of_question[question]
    names = sorted(set(questions.leaking.values()))
    leaking = {name: [number for number, of in questions.leaking.items() if of == name] for name in names}
    for name, numbers in leaking.items():
        remove(np.isin(question, numbers), f"matches a question of {name}", unfit=True)
    for name, numbers in leaking.items():
        remove(np.isin(group, group_of_question[numbers]), f"grouped with a match of {name}", unfit=True)
    remove(np.isin(question, list(questions.disputed)), "rows disagree on the answer", unfit=True)
    if config.deduplicate:
        remove(
            ~_is_first(np.asarray(questions.caseless)[question], is_kept), "repeated question", unfit=False
        )
    for tally in tallies:
        tally.check(config.max_dropped)

    copies = {}
    if config.validation:
        chosen = choose_validation_groups(
            group_of_question[np.unique(question[is_kept])], config.validation.fraction
        )
        is_stored = _is_first(group, is_kept) & np.isin(group, chosen[: config.validation.max_rows])
        copies["validation"] = is_stored.astype(np.int64)
        remove(np.isin(group, chosen), "in a validation group", unfit=False)
    return {"train": _weighted_copies(config, source, is_kept), **copies}


def _weighted_copies(config: DataConfig, source: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    """A weight of 2.5 takes every row twice, and a random half once more."""
    copies = np.zeros(len(source), dtype=np.int64)
    for number, settings in enumerate(config.sources):
        rows = np.flatnonzero(is_kept & (source == number))
        whole, part = divmod(settings.weight, 1)
        copies[rows] = whole
        copies[derive_rng("mixture", number).permutation(rows)[: round(part * len(rows))]] += 1
    if not copies.any():
        raise FlowlmError("the weights in data.train leave no rows to train on")
    return copies
