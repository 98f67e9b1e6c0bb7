"""The prepare stage: a corpus becomes token shards."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import AcquireReturnProxy, FileLock, Timeout

from flowlm.data.tables import Table, table_identity
from flowlm.data.tokens import TokenSet, TokenWriter
from flowlm.digests import file_checksum, fingerprint
from flowlm.errors import FlowlmError, first_line
from flowlm.pretrained import Pretrained
from flowlm.progress import say
from flowlm.storage import NewerFormatError, atomic_folder, remove_drafts
from flowlm_prep.columns import Source
from flowlm_prep.held_out import Benchmark, HeldOut
from flowlm_prep.packing import PackedWriter, write_packed_rows
from flowlm_prep.report import describe
from flowlm_prep.settings import DataConfig, Packing
from flowlm_prep.sharding import write_rows
from flowlm_prep.sources import check_hub_columns, check_source
from flowlm_prep.tokenizing import DocumentTokenizer, RowTokenizer

__all__ = [
    "Benchmark",
    "DataConfig",
    "HeldOut",
    "Packing",
    "Source",
    "check_data",
    "prepare",
    "tokens_folder",
]

# Raise this whenever the same settings and input would give other shards.
_RULES_VERSION = 2
_UNREAD_BY_PACKING = (
    "max_prompt_tokens",
    "cut_prompts",
    "prompt_template",
    "response_template",
    "decontaminate",
    "group_similar",
)


def check_data(config: DataConfig) -> None:
    """Raise for a missing file or column, or an empty corpus. Loads no tokenizer."""
    for source in config.all_sources:
        check_source(source, packed=config.packing is not None)


def tokens_folder(
    config: DataConfig, tokenizer: Pretrained, cache_dir: Path, benchmarks: Sequence[Benchmark]
) -> Path:
    """Named after everything that affects the shards, and nothing else."""
    unread = {
        "train",
        "tokenizer",
        "tokenizer_revision",
        "max_dropped",
        *(_UNREAD_BY_PACKING if config.packing else ()),
    }
    excluded: dict[str, Any] = {**dict.fromkeys(unread, True), "validation": {"source"}}
    settings = {
        "rules": _RULES_VERSION,
        "data": config.model_dump(exclude=excluded),
        "sources": [
            [table_identity(source, cache_dir), source.model_dump(exclude=set(Table.model_fields))]
            for source in config.all_sources
        ],
        "training_sources": len(config.sources),
        "tokenizer": tokenizer.identity(cache_dir, weights=False),
        "benchmarks": sorted({benchmark.identity for benchmark in benchmarks if config.is_decontaminated}),
    }
    return cache_dir / f"tokens-{fingerprint(settings)}"


def prepare(
    config: DataConfig, tokenizer: Pretrained, cache_dir: Path, benchmarks: Sequence[Benchmark]
) -> TokenSet:
    """The corpus as token shards, built only if they are missing or damaged."""
    folder = tokens_folder(config, tokenizer, cache_dir, benchmarks)
    if not _is_sound(folder):
        check_data(config)
        try:
            with _lock(folder):
                if not _is_sound(folder):
                    _build(config, tokenizer, benchmarks if config.is_decontaminated else [], folder)
                    say(describe(TokenSet(folder).report))
        except OSError as error:
            raise FlowlmError(f"cannot prepare {folder}: {first_line(error)}") from error
    return TokenSet(folder)


def _is_sound(folder: Path) -> bool:
    try:
        tokens = TokenSet(folder)
        tokens.response_tokens()
        return (
            tokens.report["tokenizer_checksums"] == _checksums(tokens.tokenizer_folder)
            and not tokens.damaged_files()
        )
    except NewerFormatError:
        raise
    except (FlowlmError, OSError, ValueError, EOFError, KeyError):
        return False


def _checksums(folder: Path) -> dict[str, str]:
    return {file.name: file_checksum(file) for file in sorted(folder.iterdir()) if file.is_file()}


def _lock(folder: Path) -> AcquireReturnProxy:
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        say(f"waiting for another run that is preparing {folder}")
        return lock.acquire()


def _build(config: DataConfig, pretrained: Pretrained, benchmarks: Sequence[Benchmark], folder: Path) -> None:
    for source in config.all_sources:
        check_hub_columns(source, packed=config.packing is not None)
    tokenizer = pretrained.tokenizer()
    remove_drafts(folder)
    with atomic_folder(folder) as draft:
        tokenizer.save_pretrained(draft / "tokenizer")
        writer: TokenWriter
        if config.packing:
            documents = DocumentTokenizer(tokenizer, pretrained.name, separate=config.packing.separate)
            writer = PackedWriter(draft, config.canvas, documents.vocabulary, config.packing)
            report = write_packed_rows(config, documents, writer)
        else:
            pairs = RowTokenizer(tokenizer, pretrained.name)
            writer = TokenWriter(draft, config.canvas, pairs.vocabulary)
            report = write_rows(config, pairs, benchmarks, writer, scratch=draft)
        writer.finish({**report, "tokenizer_checksums": _checksums(draft / "tokenizer")})
