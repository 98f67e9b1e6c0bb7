"""A recipe as the objects that the stages work with. Nothing in the library below sees a whole recipe."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from flowlm.data.batches import FeatureSource, LiveFeature
from flowlm.data.shards import ShardReader
from flowlm.data.tokens import TokenSet, TokenSplit
from flowlm.devices import Precision, PrecisionChoice, resolve_precision
from flowlm.errors import FlowlmError
from flowlm.evaluation.generation import fit_prompts
from flowlm.evaluation.tasks import TaskConfig, check_task, load_task, task_identity
from flowlm.methods.elastic import Elastic
from flowlm.methods.generator import ModelSpec
from flowlm.methods.interface import Method
from flowlm.methods.prompting import Prompter, TextLayout
from flowlm.pretrained import Pretrained
from flowlm.run_folder import RunFolder
from flowlm_launch.builders import BUILDERS
from flowlm_launch.builders.recipe import Recipe
from flowlm_launch.recipe import load_recipe
from flowlm_prep.cache import CacheJob, Feature
from flowlm_prep.cache_checks import check_vocabularies, width_of
from flowlm_prep.prepare import Benchmark, DataConfig, HeldOut, check_data, prepare, tokens_folder
from flowlm_prep.tiny_models import find_frozen

_SHAPING_KEYS = ("method", "model.", "reg.enabled", "encoder.layer")
_TRIMMED = "elastic.cache is trimmed"


@contextmanager
def _about(key: str) -> Iterator[None]:
    try:
        yield
    except FlowlmError as error:
        raise FlowlmError(f"{key}: {error}") from error


def _held_out(config: TaskConfig) -> list[HeldOut]:
    return [HeldOut(problem.question, problem.solution) for problem in load_task(config).problems]


class Experiment:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.folder = RunFolder(Path(recipe.output))
        self.cache_dir = Path(recipe.cache.dir)
        self.builder = BUILDERS[recipe.method](recipe)

    @property
    def frozen(self) -> dict[str, Pretrained]:
        return self.builder.frozen

    @cached_property
    def tokenizer(self) -> Pretrained:
        data = self.recipe.data
        if data.tokenizer is None:
            return self.frozen["encoder"]
        return find_frozen(data.tokenizer, data.tokenizer_revision, self.cache_dir)

    def check(self) -> None:
        """Refuse what can be seen to be wrong without loading a model or reading the corpus."""
        check_data(self.recipe.data)
        self.builder.check()
        check_vocabularies(self.tokenizer, self.frozen)

    def check_resume(self) -> None:
        """As far as the recipe alone shows; training compares the data and the frozen models too."""
        if status := self.folder.status():
            self.folder.refuse_changes(status["settings"], self._settings_without_data())

    def evaluation_names(self) -> list[str]:
        return [*self.recipe.eval, *self.builder.likelihoods()]

    def check_evaluations(self, only: Sequence[str] = ()) -> None:
        """That this machine could score them."""
        for name, config in self.recipe.eval.items():
            if name in only or not only:
                with _about(f"eval.{name}"):
                    check_task(config)
        for name, (_, corpus) in self.builder.likelihoods().items():
            if corpus is not None and (name in only or not only):
                with _about(f"likelihood.{name}"):
                    check_data(corpus)

    def check_prompts(self, only: Sequence[str] = ()) -> None:
        """That every evaluation's prompts will fit the canvas."""
        prompter = Prompter(self.tokens.tokenizer_folder, self.spec.text)
        for name, config in self.recipe.eval.items():
            if name in only or not only:
                with _about(f"eval.{name}"):
                    fit_prompts(prompter, load_task(config).problems, config.cut_prompts_at)

    def download_models(self) -> None:
        """So that nodes without a network find them in the Hugging Face cache."""
        for model in self.frozen.values():
            model.folder(weights=True)

    def earlier(self, *, pin: bool = True) -> "Experiment | None":
        """The run that must be trained before this one can start, if it has not come far enough yet."""
        init = self.recipe.init
        if init is None or self.folder.status() is not None:
            return None
        if pin:
            init.pin(self.folder.path)
        if init.recipe is None:
            return None
        output = init.run_folder(self.folder.path).path
        if output.resolve() == self.folder.path.resolve():
            raise FlowlmError(f"init: {output} cannot start from itself")
        overrides = [f"cache.dir={self.cache_dir}", *init.overrides, f"output={output}"]
        earlier = Experiment(load_recipe(init.recipe, overrides))
        earlier.check_resume()  # that what lies there is the run that `init` describes
        if init.ema and init.ema not in earlier.recipe.optimizer.ema:
            raise FlowlmError(
                f"init.ema is {init.ema}, and {init.recipe} keeps {earlier.recipe.optimizer.ema}"
            )
        ours, theirs = self.recipe.defining_settings(), earlier.recipe.defining_settings()
        shaping = [key for key in ours if key.startswith(_SHAPING_KEYS) and key != "model.dropout"]
        if differing := [key for key in shaping if theirs.get(key) != ours[key]]:
            raise FlowlmError(
                f"init: {init.recipe} differs in {', '.join(differing)}; make init.overrides match"
            )
        return None if init.find_checkpoint(self.folder.path) else earlier

    @cached_property
    def _benchmarks(self) -> list[Benchmark]:
        """Whole, so that evaluating fewer problems does not change the training data."""
        if not self.recipe.data.is_decontaminated:
            return []
        whole = {name: config.model_copy(update={"limit": None}) for name, config in self.recipe.eval.items()}
        by_identity = {task_identity(config, self.cache_dir): config for config in whole.values()}
        return [Benchmark(c.task, identity, partial(_held_out, c)) for identity, c in by_identity.items()]

    @cached_property
    def tokens_folder(self) -> Path:
        return tokens_folder(self.recipe.data, self.tokenizer, self.cache_dir, self._benchmarks)

    def prepare(self) -> TokenSet:
        """Reads the token shards through, and builds them if they are missing or damaged."""
        self.tokens = prepare(self.recipe.data, self.tokenizer, self.cache_dir, self._benchmarks)
        return self.tokens

    @cached_property
    def tokens(self) -> TokenSet:
        return TokenSet(self.tokens_folder) if self.tokens_folder.exists() else self.prepare()

    def corpus(self, data: DataConfig | None) -> TokenSplit:
        """Held-out text as rows: `data` packed with the run's tokenizer, or else the validation split."""
        if data is None:
            return self.tokens.splits["validation"]
        return prepare(data, self.tokenizer, self.cache_dir, []).splits["train"]

    def is_trained(self) -> bool:
        status = self.folder.status()
        return status is not None and status["step"] == self.recipe.train.total_steps(
            len(self.tokens.splits["train"])
        )

    def _precision(self, key: str, choice: PrecisionChoice) -> Precision:
        """A run keeps the precision that `auto` first gave it, on whatever hardware it resumes."""
        status = self.folder.status()
        return status["settings"][key] if status and choice == "auto" else resolve_precision(choice)

    @cached_property
    def precision(self) -> Precision:
        return self._precision("train.precision", self.recipe.train.precision)

    @cached_property
    def frozen_precision(self) -> Precision:
        return self._precision("cache.precision", self.recipe.cache.precision)

    def features(self) -> dict[str, Feature]:
        return self.builder.features(self.frozen_precision)

    def _cache_job(self, role: str, feature: Feature, split: str) -> CacheJob:
        def job(name: str, trim: Elastic | None = None) -> CacheJob:
            tokens, width = self.tokens.splits[name], width_of(self.frozen[role])
            return CacheJob.of(
                role, feature, width, tokens, self.recipe.cache, torch.cuda.is_available(), trim
            )

        trim = self.builder.trim(role, self.tokens)
        if trim is None:
            return job(split)
        # The two caches round a tail differently, so a run keeps to the one that it began with.
        if status := self.folder.status():
            return job(split, trim if status["settings"].get(_TRIMMED) else None)
        if trim.config.cache == "trimmed" or any(job(name).shards.missing() for name in self.tokens.splits):
            return job(split, trim)
        return job(split)

    def has_cache(self) -> bool:
        """Whether there are cache jobs. Unlike listing them, this does not prepare the corpus."""
        return not all(map(self.builder.is_live, self.features()))

    def cache_jobs(self) -> list[CacheJob]:
        return [
            self._cache_job(role, feature, split)
            for role, feature in self.features().items()
            for split in self.tokens.splits
            if not self.builder.is_live(role)
        ]

    def feature_sources(self) -> dict[str, dict[str, FeatureSource]]:
        """By split, then by feature."""
        features = self.features()

        def source(role: str, split: str) -> FeatureSource:
            if self.builder.is_live(role):
                return LiveFeature(features[role])
            return ShardReader(
                self._cache_job(role, features[role], split).shards, features[role].block_sizes
            )

        return {split: {role: source(role, split) for role in features} for split in self.tokens.splits}

    @cached_property
    def spec(self) -> ModelSpec:
        return self.builder.spec(self.text_layout(self.tokens.vocabulary.eos_id), self.tokens)

    def text_layout(self, eos_id: int) -> TextLayout:
        data = self.recipe.data
        return TextLayout(
            canvas=data.canvas,
            eos_id=eos_id,
            rows="pairs" if data.packing is None else "framed" if data.packing.frame else "packed",
            prompt_template=data.prompt_template,
            max_prompt_tokens=data.max_prompt_tokens,
        )

    def method(self, planned_steps: int) -> Method:
        return self.builder.method(self.spec, self.precision, planned_steps)

    def _settings_without_data(self) -> dict[str, Any]:
        precisions = {"train.precision": self.precision, "cache.precision": self.frozen_precision}
        return self.recipe.defining_settings() | precisions

    def settings(self) -> dict[str, Any]:
        """All that a resume must match."""
        return {
            **self._settings_without_data(),
            "data.train, as tokenized and cleared of eval's problems": self.tokens.splits["train"].checksum,
            _TRIMMED: any(job.trim for job in self.cache_jobs()),
            **self.builder.data_dependent_settings(self.spec),
            **{f"{role}.model": m.identity(self.cache_dir, weights=True) for role, m in self.frozen.items()},
        }
