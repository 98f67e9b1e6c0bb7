"""Feature caching against a plain padded Hugging Face loop, and what the compact codec costs in error.

    python benchmarks/features.py GSM8K_FOLDER --json results.json

Real GSM8K rows on a canvas of 1024, through SmolLM2-135M as encoder and teacher. The layers read lie as deep
in it as the paper's do in Qwen3. `plain_cut` is the plain loop on a model cut at the layer read.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from figures import parser_for, publish
from flowlm.data.codecs import PackedBatch, encode
from flowlm.devices import device_name, local_device
from flowlm_launch.bench.timing import Timing, timed
from flowlm_launch.experiment import Experiment
from flowlm_launch.recipe import load_recipe
from flowlm_prep.cache import CacheJob

LAYERS = {"encoder": [21], "teacher": [21, 26]}
PAPER_WIDTHS, PAPER_TOKENS = {"encoder": 1024, "teacher": 2048}, 62 + 170
CODEC_ROWS = 4


def experiment_on(gsm8k: Path, folder: Path, name: str, rows: int, canvas: int) -> Experiment:
    overrides = {
        "data.train": f"{{path: '{gsm8k / 'train.jsonl'}', limit: {rows}}}",
        "data.canvas": canvas,
        "data.validation": "null",
        "encoder.layer": LAYERS["encoder"][0],
        "repa.teacher_layer": LAYERS["teacher"][0],
        "reg.teacher_layer": LAYERS["teacher"][1],
        "cache.dir": folder / name,
        "output": folder,
    }
    return Experiment(load_recipe("quickstart", [f"{key}={value}" for key, value in overrides.items()]))


@torch.no_grad()
def plain_loop(job: CacheJob, model: Any, folder: Path, rows: int) -> None:
    """In the corpus's order. The encoder fills the canvas; the teacher pads to the batch's longest row."""
    for start in range(0, rows, job.batch_rows):
        batch = job.tokens.read(np.arange(start, min(start + job.batch_rows, rows)))
        length = job.tokens.canvas if job.name == "encoder" else batch.total_len.max()
        ids, mask = (torch.as_tensor(x[:, :length], device=model.device) for x in (batch.ids, batch.is_valid))
        states = model(ids, attention_mask=mask, output_hidden_states=True, use_cache=False).hidden_states
        kept = {str(layer): states[layer].bfloat16().cpu() for layer in LAYERS[job.name]}
        save_file(kept, folder / f"{job.name}-{start}.safetensors")


def extraction(job: CacheJob, folder: Path) -> dict[str, Timing]:
    device, rows = local_device(), len(job.tokens)
    job.feature(job.tokens.read(np.arange(1)))
    job.shards.create()

    def write_shards() -> None:
        for shard in range(len(job.shards)):
            job.write_shard(shard, lambda _: None)

    timings = {"fast": timed(write_shards, device)}
    dtype = torch.bfloat16 if job.feature.precision == "bf16" else torch.float32
    model = transformers.AutoModel.from_pretrained(job.feature.source.folder(weights=True), dtype=dtype).to(
        device
    )
    plain_loop(job, model, folder, 1)
    timings["plain"] = timed(partial(plain_loop, job, model, folder, rows), device)
    del model.layers[max(LAYERS[job.name]) :]
    timings["plain_cut"] = timed(partial(plain_loop, job, model, folder, rows), device)
    return timings


def codec(job: CacheJob, experiment: Experiment) -> dict[str, float]:
    """On rows of the paper's mean length. For its widths, the model's channels are repeated."""
    tokens, bounds, cpu = experiment.tokens.splits["train"], job.feature.BLOCKS, torch.device("cpu")
    figures = {f"{name}_error": 0.0 for name in bounds} | {"bytes_per_row_at_paper_widths": 0.0}
    # SmolLM2's own EOS gives an almost constant tail, which would flatter the codec.
    papers_eos = job.feature.source.tokenizer().convert_tokens_to_ids("<|im_end|>")
    for row in np.argsort(np.abs(tokens.total_len - PAPER_TOKENS), kind="stable")[:CODEC_ROWS]:
        rows = tokens.read(np.array([row]))
        rows.ids[rows.ids == tokens.vocabulary.eos_id] = papers_eos
        values, sizes = job.feature(rows).cpu(), job.feature.block_sizes(rows)[0].tolist()
        blocks = dict(zip(bounds, values.split(sizes), strict=True))
        decoded = PackedBatch(
            [encode(blocks, bounds, "compact")], list(bounds), values.shape[1], cpu
        ).decode()
        for (name, block), stored in zip(blocks.items(), decoded.split(sizes), strict=True):
            error = float((stored - block).norm() / block.norm())
            figures[f"{name}_error"] = max(figures[f"{name}_error"], error)
        channels = torch.arange(PAPER_WIDTHS[job.name]) % values.shape[1]
        record = encode({name: block[:, channels] for name, block in blocks.items()}, bounds, "compact")
        figures["bytes_per_row_at_paper_widths"] += len(record) / CODEC_ROWS
    return figures


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("gsm8k", type=Path, help="a folder with GSM8K's train.jsonl")
    parser.add_argument("--rows", type=int, default=1024 if torch.cuda.is_available() else 16)
    parser.add_argument("--canvas", type=int, default=1024)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        experiment = experiment_on(args.gsm8k, folder, "timed", args.rows, args.canvas)
        jobs, many = experiment.cache_jobs(), experiment_on(args.gsm8k, folder, "many", 1000, args.canvas)
        timings = {job.name: extraction(job, folder) for job in jobs}
        codecs = {job.name: codec(job, many) for job in jobs}
    timings["both"] = {
        side: Timing(*np.add(timings["encoder"][side], timings["teacher"][side]).tolist())
        for side in timings["encoder"]
    }
    speeds = {
        name: {
            "rows_per_s": len(jobs[0].tokens) / sides["fast"].seconds,
            "speed_up": sides["plain"].seconds / sides["fast"].seconds,
            "speed_up_by_cpu_time": sides["plain"].cpu_seconds / sides["fast"].cpu_seconds,
            "speed_up_over_plain_cut_by_cpu_time": sides["plain_cut"].cpu_seconds / sides["fast"].cpu_seconds,
        }
        for name, sides in timings.items()
    }
    total = sum(each["bytes_per_row_at_paper_widths"] for each in codecs.values())
    where = {"device": device_name(local_device()), "precision": experiment.frozen_precision}
    publish({**where, "extraction": speeds, "codec": {**codecs, "mb_per_row": total / 1e6}}, args.json)


if __name__ == "__main__":
    main()
