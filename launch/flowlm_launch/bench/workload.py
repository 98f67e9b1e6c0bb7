"""ELF-REG's GSM8K recipe over random rows, features and frozen models of the true shapes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models

from flowlm.data.codecs import encode
from flowlm.data.tokens import TokenSet, TokenWriter, Vocabulary
from flowlm.devices import local_device
from flowlm.errors import FlowlmError
from flowlm.methods.elf import ElfMethod
from flowlm.methods.features import standardize
from flowlm_launch.bench.options import BenchOptions
from flowlm_launch.builders.elf import ElfRecipe
from flowlm_launch.experiment import Experiment
from flowlm_launch.recipe import load_recipe
from flowlm_launch.recipe_files import find_config, read_config

PROMPT_SHARE, RESPONSE_SHARE = 62 / 1024, 170 / 1024  # of the canvas, in the paper's mean GSM8K row
_TAIL_SPREAD = 0.15  # of a tail around its mean, as measured on SmolLM2
_TINY = (
    *("model.width=32", "model.depth=2", "model.heads=2", "model.bottleneck=16", "data.canvas=64"),
    *("encoder.layer=2", "repa.depth=1", "repa.teacher_layer=2", "repa.projector_width=32"),
    *("reg.teacher_layer=3", "train.global_batch=10", "train.micro_batch=5"),
)


@dataclass(frozen=True)
class FrozenShapes:
    vocabulary: int
    widths: dict[str, int]
    heads: int
    head_width: int


_QWEN3 = FrozenShapes(151_669, {"encoder": 1024, "teacher": 2048}, 16, 128)  # 0.6B and 1.7B
_TINY_QWEN3 = FrozenShapes(1001, {"encoder": 32, "teacher": 48}, 4, 8)


def size_of(options: BenchOptions) -> str:
    return options.size or ("l" if torch.cuda.is_available() else "b")


def bench_recipe(options: BenchOptions, *last: str) -> ElfRecipe:
    size = size_of(options)
    if size == "tiny":
        sized = list(_TINY)
    else:
        sections = read_config(find_config(f"elf-{size}", "model"), "model")
        sized = [
            f"{name}.{key}={value}" for name in ("model", "repa") for key, value in sections[name].items()
        ]
    defaults = ["train.precision=auto", "eval=null", "sampler.nfe=8"]
    if not torch.cuda.is_available():
        defaults += ["train.global_batch=10", "sampler.nfe=4"]  # a step of 512 rows would take many minutes
    recipe = load_recipe("gsm8k-b-reg", [*defaults, *sized, *options.overrides, *last])
    assert isinstance(recipe, ElfRecipe)
    if recipe.encoder.layer is None or recipe.data.canvas < 16:
        raise FlowlmError("bench needs a causal encoder's layer, and a canvas of at least 16")
    return recipe


class Workload:
    """Its files are in `folder`, which all ranks see; one of them calls `create`."""

    def __init__(self, options: BenchOptions, folder: Path, *overrides: str) -> None:
        self.options, self.folder, self.device = options, folder, local_device()
        self.shapes = _TINY_QWEN3 if options.size == "tiny" else _QWEN3
        self.precision = Experiment(bench_recipe(options, f"output={folder}")).precision
        paths = [
            f"{role}.{key}"
            for role in self.shapes.widths
            for key in (f"model={folder / role}", "revision=null")
        ]
        own = f"cache.dir={folder}", f"output={folder}", f"cache.precision={self.precision}"
        self.recipe = recipe = bench_recipe(options, *paths, *own, *overrides)
        self.experiment = Experiment(recipe)
        self.layers = {
            "encoder": [recipe.encoder.layer or 1],
            "teacher": [term.teacher_layer for term in (recipe.repa, recipe.reg) if term.enabled],
        }

    def _qwen3_config(self, role: str) -> Any:
        from transformers import Qwen3Config

        width = self.shapes.widths[role]
        return Qwen3Config(
            vocab_size=self.shapes.vocabulary,
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=max(self.layers[role], default=1),
            num_attention_heads=self.shapes.heads,
            num_key_value_heads=self.shapes.heads // 2,
            head_dim=self.shapes.head_width,
        )

    def create(self, rows: int) -> None:
        """Token shards, a tokenizer, and the frozen models without their weights."""
        canvas, eos = self.recipe.data.canvas, self.shapes.vocabulary - 1
        prompt, total = round(PROMPT_SHARE * canvas), round((PROMPT_SHARE + RESPONSE_SHARE) * canvas)
        ids = np.random.default_rng(0).integers(0, eos, (rows, total), dtype=np.int32)
        ids[:, -1] = eos
        (self.folder / "tokens").mkdir()
        writer = TokenWriter(self.folder / "tokens", canvas, Vocabulary(eos + 1, eos, [eos]))
        writer.add("train", ids.flatten(), np.full(rows, prompt), np.full(rows, total))
        writer.finish({})
        words = models.WordLevel({str(index): index for index in range(eos + 1)}, unk_token="0")
        Tokenizer(words).save(str(self.folder / "tokenizer.json"))
        for role in self.shapes.widths:
            self._qwen3_config(role).save_pretrained(self.folder / role)

    def open(self) -> None:
        self.experiment.tokens = TokenSet(self.folder / "tokens")
        self.tokens = self.experiment.tokens.splits["train"]

    def write_frozen_weights(self, role: str) -> Path:
        import transformers

        with torch.device("meta"):
            model = transformers.AutoModel.from_config(self._qwen3_config(role), dtype=torch.bfloat16)
        # Drawing billions of numbers would take a minute. A prime count keeps the matrices' rows apart.
        pool = (0.02 * torch.randn(1_000_003)).bfloat16()
        for parameter in model.to_empty(device="cpu").parameters():
            values = pool.repeat(parameter.numel() // len(pool) + 1)[: parameter.numel()]
            parameter.data = values.view_as(parameter) if parameter.ndim > 1 else torch.ones_like(parameter)
        transformers.logging.disable_progress_bar()
        model.save_pretrained(self.folder / role)
        return self.folder / role

    def write_features(self) -> None:
        """Shards in which every row is the same record, and the weights of any model that runs live."""
        for role in filter(self.experiment.builder.is_live, self.experiment.frozen):
            self.write_frozen_weights(role)
        for job in self.experiment.cache_jobs():
            bounds, shards = job.feature.BLOCKS, job.shards
            sizes = job.feature.block_sizes(self.tokens.read(np.arange(1)))[0].tolist()
            blocks = {
                name: torch.randn(n, shards.layout.width) for name, n in zip(bounds, sizes, strict=True)
            }
            if "tail" in blocks:
                blocks["tail"] = standardize(torch.randn(shards.layout.width) + _TAIL_SPREAD * blocks["tail"])
            record = encode(blocks, bounds, shards.layout.codec)
            shards.create()
            for shard in range(len(shards)):
                with shards.writer(shard) as write:
                    for row_id in shards.row_ids(shard).tolist():
                        write(row_id, record)

    def student(self) -> ElfMethod:
        torch.manual_seed(0)
        with self.device:
            method = self.experiment.method(1)
        assert isinstance(method, ElfMethod)
        # It starts at zero, which would send no gradient into the blocks.
        torch.nn.init.normal_(method.network.clean_head.linear.weight, std=0.02)
        return method.to(self.device)


def scratch_folder(options: BenchOptions) -> TemporaryDirectory[str]:
    """Under cache.dir, so that shards come from the file system that training reads."""
    parent = Path(bench_recipe(options).cache.dir)
    parent.mkdir(parents=True, exist_ok=True)
    return TemporaryDirectory(prefix=".bench-", dir=parent)


@contextmanager
def workload(options: BenchOptions, rows: int, *overrides: str) -> Iterator[Workload]:
    """For one process."""
    with scratch_folder(options) as folder:
        load = Workload(options, Path(folder), *overrides)
        load.create(rows)
        load.open()
        yield load
