"""The authors' checkpoints as model folders."""

import tempfile
from pathlib import Path

from flowlm.errors import FlowlmError
from flowlm.model_folder import export, write_assets
from flowlm_launch.experiment import Experiment
from flowlm_prep.tokenizing import RowTokenizer


def import_checkpoint(experiment: Experiment, path: Path, ema: float | None, out: Path) -> None:
    """The file gives the sizes, and the recipe the encoder, tokenizer, canvas, template and sampler."""
    if not path.exists():
        raise FlowlmError(f"no such file: {path}")
    tokenizer = experiment.tokenizer.tokenizer()
    vocabulary = RowTokenizer(tokenizer, experiment.tokenizer.name).vocabulary
    text = experiment.text_layout(vocabulary.eos_id)
    try:
        spec, weights, source = experiment.builder.read_published(path, ema, text, vocabulary.size)
    except FlowlmError as error:
        raise FlowlmError(f"cannot import {path}: {error}") from error
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(Path(scratch) / "tokenizer")
        write_assets(Path(scratch) / "assets", spec, Path(scratch) / "tokenizer", experiment.builder.bundled)
        export(
            out,
            Path(scratch) / "assets",
            weights,
            {"checkpoint": path.resolve().name, **source},
            for_training=True,
        )
