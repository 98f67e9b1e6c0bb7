"""The prepare stage: a corpus becomes token shards."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from flowlm.data.tables import Table, check_table, table_identity
from flowlm.data.templates import fill
from flowlm.data.tokens import TokenSet, TokenWriter
from flowlm.digests import fingerprint
from flowlm.errors import FlowlmError
from flowlm.pretrained import Pretrained
from flowlm.progress import say
from flowlm.storage import NewerFormatError, atomic_folder, remove_drafts
from flowlm_prep.held_out import Benchmark, HeldOut
from flowlm_prep.settings import DataConfig
from flowlm_prep.sources import read_examples
from flowlm_prep.tokenizing import RowTokenizer

__all__ = ["Benchmark", "DataConfig", "HeldOut", "check_data", "prepare", "tokens_folder"]

# Raise this whenever the same settings and input would give other shards.
_RULES_VERSION = 0


def check_data(config: DataConfig) -> None:
    for source in config.sources:
        check_table(source)
        if next(read_examples(source, Counter()), None) is None:
            raise FlowlmError(f"{source.path} has no rows")


def tokens_folder(
    config: DataConfig, tokenizer: Pretrained, cache_dir: Path, benchmarks: Sequence[Benchmark]
) -> Path:
    """Named after everything that affects the shards, and nothing else."""
    settings = {
        "rules": _RULES_VERSION,
        "data": config.model_dump(exclude={"train", "tokenizer", "tokenizer_revision", "max_dropped"}),
        "sources": [
            [table_identity(source, cache_dir), source.model_dump(exclude=set(Table.model_fields))]
            for source in config.sources
        ],
        "tokenizer": tokenizer.identity(cache_dir, weights=False),
        "benchmarks": sorted({benchmark.identity for benchmark in benchmarks if config.decontaminate}),
    }
    return cache_dir / f"tokens-{fingerprint(settings)}"


def prepare(
    config: DataConfig, tokenizer: Pretrained, cache_dir: Path, benchmarks: Sequence[Benchmark]
) -> TokenSet:
    """The corpus as token shards, built only if they are missing or damaged."""
    folder = tokens_folder(config, tokenizer, cache_dir, benchmarks)
    if not _is_sound(folder):
        check_data(config)
        cache_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if not _is_sound(folder):
                remove_drafts(folder)
                with atomic_folder(folder) as draft:
                    _build(config, tokenizer, draft)
    return TokenSet(folder)


def _is_sound(folder: Path) -> bool:
    try:
        return not TokenSet(folder).damaged_files()
    except NewerFormatError:
        raise
    except FlowlmError:
        return False


def _build(config: DataConfig, pretrained: Pretrained, folder: Path) -> None:
    tokenizer = pretrained.tokenizer()
    tokenizer.save_pretrained(folder / "tokenizer")
    encoder = RowTokenizer(tokenizer, pretrained.name)
    writer = TokenWriter(folder, config.canvas, encoder.vocabulary)
    dropped: Counter[str] = Counter()
    examples = [example for source in config.sources for example in read_examples(source, dropped)]
    rows, prompt_len = encoder.encode(
        [fill(config.prompt_template, {"prompt": e.question}) for e in examples],
        [fill(config.response_template, {"response": e.response}) for e in examples],
    )
    limit = config.max_prompt_tokens or config.canvas
    kept = [i for i, row in enumerate(rows) if len(row) <= config.canvas and prompt_len[i] <= limit]
    dropped["too long"] = len(rows) - len(kept)
    if not kept:
        raise FlowlmError("every row is too long; raise data.canvas")
    ids = np.concatenate([rows[i] for i in kept])
    writer.add("train", ids, np.array(prompt_len)[kept], np.array([len(rows[i]) for i in kept]))
    writer.finish({"dropped": dict(dropped)})
    say(f"prepared {len(kept)} rows; dropped {dict(dropped)}")
