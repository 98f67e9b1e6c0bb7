"""One named evaluation of one model: generate what is missing, then score each variant."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flowlm.devices import local_device, resolve_precision
from flowlm.digests import file_checksum, fingerprint
from flowlm.evaluation.generation import SampleLog, fit_prompts, generate_missing
from flowlm.evaluation.scoring import read_scores, score_file
from flowlm.evaluation.settings import EvalConfig, Variant
from flowlm.evaluation.tasks import Task, load_task
from flowlm.methods.generator import Generator, SamplerSettings
from flowlm.model_folder import open_generator, read_spec


@dataclass(frozen=True)
class Weights:
    identity: str  # changes whenever the numbers do
    source: Mapping[str, Any]  # recorded with each score: step, ema, ...
    load: Callable[[], Mapping[str, Tensor] | None]  # None: the model folder's own


def _mean_cost(samples: Path) -> dict[str, float]:
    """Of a sample, retries included: network calls, and those times their canvas."""
    rows = list(map(json.loads, samples.read_bytes().splitlines()))
    return {key: sum(row[key] for row in rows) / len(rows) for key in ("calls", "positions")}


@dataclass
class Evaluation:
    name: str
    config: EvalConfig
    default_sampler: SamplerSettings
    model: Path  # a model folder, or a run's assets
    weights: Callable[[float | None], Weights]  # by EMA
    out: Path

    @cached_property
    def task(self) -> Task:
        return load_task(self.config)

    @cached_property
    def variants(self) -> list[Variant]:
        return list(self.config.variants(self.default_sampler, f"eval.{self.name}"))

    @cached_property
    def prompts(self) -> dict[str, list[int]]:
        prompter = read_spec(self.model)[0].prompter(self.model)
        return fit_prompts(prompter, self.task.problems, self.config.cut_prompts_at)

    def check(self) -> None:
        """Refuse missing weights and prompts that do not fit, before anything is generated."""
        for variant in self.variants:
            self._log(variant)

    @cached_property
    def basis(self) -> str:
        """What results must share to be shown together: the model, the problems and the rule."""
        answers = [problem.answer for problem in self.task.problems]
        weights = self.weights(self.config.ema).identity
        return fingerprint([weights, self._prompts_identity, answers, self.task.record()])

    def _settings(self, variant: Variant) -> dict[str, Any]:
        device = local_device()
        return {
            **self.weights(variant.ema).source,
            "nfe": variant.sampler.network_calls,
            **variant.sampler.model_dump(include={"guidance"}),
            "sampler": variant.sampler.model_dump(),
            "precision": resolve_precision(self.config.precision),
            "basis": self.basis,
            "cut_prompts_at": self.config.cut_prompts_at,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        }

    @cached_property
    def _prompts_identity(self) -> str:
        return fingerprint(self.prompts)

    def _log(self, variant: Variant) -> SampleLog:
        """Keyed by all that a sample depends on, so that a stale one is never reused and none is lost."""
        key = [
            self.weights(variant.ema).identity,
            variant.sampler.model_dump(),
            resolve_precision(self.config.precision),
            local_device().type,  # CPUs and GPUs draw different noise
            self._prompts_identity,
        ]
        return SampleLog(self.out / ".parts" / fingerprint(key))

    def generator(self, ema: float | None) -> Generator:
        config = self.config
        compile = local_device().type == "cuda" if config.compile is None else config.compile
        return open_generator(
            self.model, self.weights(ema).load(), precision=config.precision, compile=compile
        )

    def generate(self, worker: int = 0, workers: int = 1) -> None:
        config = self.config
        for ema in dict.fromkeys(variant.ema for variant in self.variants):
            logs = {variant.sampler: self._log(variant) for variant in self.variants if variant.ema == ema}
            load = partial(self.generator, ema)
            generate_missing(load, self.prompts, logs, config.seeds, config.batch, worker, workers)

    def is_generated(self) -> bool:
        wanted = {(problem, seed) for problem in self.prompts for seed in self.config.seeds}
        return all(wanted <= self._log(variant).read().keys() for variant in self.variants)

    def folder(self, variant: Variant) -> Path:
        return self.out / variant.label

    def _inputs(self, samples: Path) -> str:
        answers = [(problem.id, problem.answer) for problem in self.task.problems]
        return fingerprint([file_checksum(samples), answers, self.task.record()])

    def is_scored(self) -> bool:
        """On any device, so that a login node can tell."""
        wanted = [(p.id, seed, p.question) for p in self.task.problems for seed in self.config.seeds]
        local = {"device", "precision"} if self.config.precision == "auto" else {"device"}
        for variant in self.variants:
            samples = self.folder(variant) / "samples.jsonl"
            if not (samples.exists() and samples.with_name("scores.json").exists()):
                return False
            known = read_scores(samples.parent).get("settings", {})
            settings = {**self._settings(variant), "inputs": self._inputs(samples)}
            if any(known.get(key) != settings[key] for key in settings.keys() - local):
                return False
            rows = map(json.loads, samples.read_bytes().splitlines())
            if [(row["id"], row["seed"], row["question"]) for row in rows] != wanted:
                return False
        return True

    def score(self) -> dict[str, dict[str, Any]]:
        """Scores by variant label, once all workers have generated. Finished ones are only read."""
        scores = {}
        for variant in self.variants:
            folder = self.folder(variant)
            samples = folder / "samples.jsonl"
            self._log(variant).write_samples(samples, self.task.problems, self.config.seeds)
            settings = {**self._settings(variant), "inputs": self._inputs(samples)}
            settings["cost"] = _mean_cost(samples)
            known = read_scores(folder) if (folder / "scores.json").exists() else {}
            is_current = known.get("settings") == settings
            scores[variant.label] = known if is_current else score_file(self.task, samples, folder, settings)
        return scores
