"""One pass over the corpus that tokenises and examines it, and one over the tokens that writes shards."""

import itertools
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowlm.data.templates import fill
from flowlm.data.tokens import TokenWriter
from flowlm.progress import progress
from flowlm_prep.columns import Source
from flowlm_prep.decontamination import HeldOutIndex
from flowlm_prep.examples import Example
from flowlm_prep.held_out import Benchmark
from flowlm_prep.questions import Questions
from flowlm_prep.report import Tally, make_report
from flowlm_prep.selection import select_rows
from flowlm_prep.settings import DataConfig
from flowlm_prep.sources import read_examples
from flowlm_prep.spool import Spool
from flowlm_prep.tokenizing import RowTokenizer, TokenizedRow

_BATCH_ROWS = 2048
_CUT = "prompts were cut to data.max_prompt_tokens"


def write_rows(
    config: DataConfig,
    tokenizer: RowTokenizer,
    benchmarks: Sequence[Benchmark],
    writer: TokenWriter,
    scratch: Path,
) -> dict[str, Any]:
    """Returns the report. The tokens wait in `scratch` between the passes."""
    held_out = HeldOutIndex(benchmarks)
    # Groups decide only what is held out, so a corpus that holds nothing out is spared finding them.
    questions = Questions(
        held_out, group_similar=config.group_similar and bool(benchmarks or config.validation)
    )
    tallies = [Tally(source.path) for source in config.sources]
    question_of_row = array("i")
    with tempfile.TemporaryFile(dir=scratch) as file:
        spool = Spool(file)
        for source, tally in zip(config.sources, tallies, strict=True):
            for examples in _batches(source, tally):
                rows = tokenizer.encode(
                    [fill(config.prompt_template, {"prompt": example.prompt}) for example in examples],
                    [fill(config.response_template, {"response": example.response}) for example in examples],
                )
                if config.cut_prompts and config.max_prompt_tokens:
                    limit = config.max_prompt_tokens
                    tokenizer.warnings[_CUT] += sum(row.prompt_len > limit for row in rows)
                    rows = [_with_prompt_cut(row, limit) for row in rows]
                faults = [
                    _fault(config, example, row, held_out)
                    for example, row in zip(examples, rows, strict=True)
                ]
                tally.dropped.update(filter(None, faults))
                is_fit = [fault is None for fault in faults]
                question_of_row.extend(itertools.compress(questions.add(examples), is_fit))
                spool.extend(list(itertools.compress(rows, is_fit)))
            tally.check(config.max_dropped)
        source_of_row = np.repeat(np.arange(len(tallies)), [tally.kept for tally in tallies])
        copies = select_rows(config, questions, np.asarray(question_of_row), source_of_row, tallies)
        spool.write_to(writer, copies)
    sizes = {split: int(counts.sum()) for split, counts in copies.items()}
    return make_report(tallies, sizes, tokenizer.warnings)


def _batches(source: Source, tally: Tally) -> Iterator[list[Example]]:
    with progress(
        read_examples(source, tally), label=f"preparing {Path(source.path).name}", unit="row"
    ) as rows:
        examples = filter(None, rows)
        while batch := list(itertools.islice(examples, _BATCH_ROWS)):
            yield batch


def _with_prompt_cut(row: TokenizedRow, limit: int) -> TokenizedRow:
    return (
        row if row.prompt_len <= limit else TokenizedRow(row.ids[:limit] + row.ids[row.prompt_len :], limit)
    )


def _fault(config: DataConfig, example: Example, row: TokenizedRow, held_out: HeldOutIndex) -> str | None:
    if config.max_prompt_tokens and row.prompt_len > config.max_prompt_tokens:
        return "prompt too long"
    if len(row.ids) > config.canvas:
        return "longer than the canvas"
    if row.ids.index(row.ids[-1], row.prompt_len) < len(row.ids) - 1:
        return "end-of-text token inside the response"
    if name := held_out.match_solution(example.response):
        return f"matches a solution of {name}"
    return None
