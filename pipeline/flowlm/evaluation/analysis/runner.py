"""The analyses of one evaluation: make the records that are missing, then summarise them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from flowlm.data.templates import fill
from flowlm.devices import local_device, resolve_precision
from flowlm.digests import fingerprint
from flowlm.errors import FlowlmError
from flowlm.evaluation.analysis.recovery import Recovery
from flowlm.evaluation.analysis.settings import AnalysisConfig
from flowlm.evaluation.analysis.summary import (
    ANALYSIS_FILE,
    VERSION,
    read_analysis,
    summarize_recovery,
    summarize_trajectory,
    write_analysis,
)
from flowlm.evaluation.analysis.trajectory import euler_sampler, follow
from flowlm.evaluation.generation import SampleLog, even_batches
from flowlm.evaluation.runner import Evaluation
from flowlm.methods.elf_generator import ElfGenerator, ElfSpec
from flowlm.methods.elf_sampling import SamplerConfig
from flowlm.model_folder import read_spec
from flowlm.progress import progress

# Each exit's prediction waits for the endpoint: 4 MiB a row at canvas 1024 and width 1024.
EXIT_STATES_BYTES = 2 << 30


@dataclass
class Analysis:
    """Of the evaluation's own weights and sampler, not of its sweep."""

    evaluation: Evaluation
    config: AnalysisConfig
    response_template: str

    @cached_property
    def sampler(self) -> SamplerConfig:
        return euler_sampler(self.evaluation.variants[0].sampler)

    @cached_property
    def exits(self) -> list[int]:
        return self.config.exits_for(self.sampler, f"eval.{self.evaluation.name}.analysis")

    @cached_property
    def prompts(self) -> dict[str, list[int]]:
        return dict(list(self.evaluation.prompts.items())[: self.config.limit])

    @cached_property
    def gold_rows(self) -> dict[str, list[int]]:
        """Prompt, gold response and EOS, for the problems whose row fits the canvas."""
        if not self.config.recovery:
            return {}
        spec = read_spec(self.evaluation.model)[0]
        prompter, rows = spec.prompter(self.evaluation.model), {}
        for problem in self.evaluation.task.problems[: self.config.limit]:
            response = fill(self.response_template, {"response": problem.worked_answer or problem.answer})
            row = [*self.prompts[problem.id], *prompter.token_ids(response), spec.text.eos_id]
            if len(row) <= spec.canvas:
                rows[problem.id] = row
        if not rows:
            raise FlowlmError(
                f"eval.{self.evaluation.name}.analysis.recovery: no gold response fits the canvas of "
                f"{spec.canvas}; set it to []"
            )
        return rows

    @cached_property
    def batch_size(self) -> int:
        spec = read_spec(self.evaluation.model)[0]
        assert isinstance(spec, ElfSpec)
        row_bytes = 4 * (spec.canvas * spec.shape.latent_width + (spec.shape.reg_width or 0))
        affordable = EXIT_STATES_BYTES // (row_bytes * (len(self.exits) if self.config.trajectory else 1))
        return max(1, min(self.evaluation.config.batch, affordable))

    @cached_property
    def _keys(self) -> dict[str, str]:
        """What a record depends on, but for the hardware. Raising `limit` or `seeds` reuses records."""
        evaluation = self.evaluation
        shared = [VERSION, evaluation.weights(evaluation.config.ema).identity, evaluation.prompts]
        golds = [problem.worked_answer or problem.answer for problem in evaluation.task.problems]
        corruption = [self.sampler.guidance, self.config.recovery, self.response_template, golds]
        return {
            "trajectory": fingerprint([shared, self.sampler.model_dump(), self.exits]),
            "recovery": fingerprint([shared, corruption]),
        }

    @cached_property
    def _hardware(self) -> dict[str, str]:
        """CPUs and GPUs draw different noise."""
        precision = resolve_precision(self.evaluation.config.precision)
        return {"precision": precision, "device": local_device().type}

    @cached_property
    def _logs(self) -> dict[str, SampleLog]:
        parts = self.evaluation.out / ".parts"
        return {
            kind: SampleLog(parts / fingerprint([key, self._hardware])) for kind, key in self._keys.items()
        }

    @cached_property
    def _wanted(self) -> dict[str, list[tuple[str, int]]]:
        problems = {"trajectory": self.prompts if self.config.trajectory else {}, "recovery": self.gold_rows}
        return {
            kind: [(i, seed) for i in ids for seed in self.config.seeds] for kind, ids in problems.items()
        }

    def _missing(self) -> dict[str, set[tuple[str, int]]]:
        return {kind: set(wanted) - self._logs[kind].read().keys() for kind, wanted in self._wanted.items()}

    def is_generated(self) -> bool:
        return self.is_summarized() or not any(self._missing().values())

    def generate(self, worker: int = 0, workers: int = 1) -> None:
        """This worker's share. A kill loses at most one seed of one batch."""
        mine = list(self.prompts)[worker::workers]
        missing = self._missing()
        total = sum((i, s) in pairs for pairs in missing.values() for i in mine for s in self.config.seeds)
        if not total:
            return
        generator = self.evaluation.generator(self.evaluation.config.ema)
        assert isinstance(generator, ElfGenerator)
        with progress(label="analyse", unit="sample", total=total) as bar:
            for ids in even_batches(mine, self.batch_size):
                for kind, seed, records in self._analyse(generator, ids, missing):
                    new = [
                        {"id": i, "seed": seed, **record}
                        for i, record in zip(ids, records, strict=True)
                        if (i, seed) in missing[kind]
                    ]
                    self._logs[kind].add(new)
                    bar.update(len(new))

    def _analyse(
        self, generator: ElfGenerator, ids: Sequence[str], missing: Mapping[str, set[tuple[str, int]]]
    ) -> Iterator[tuple[str, int, list[dict[str, Any]]]]:
        seeds = {
            kind: [seed for seed in self.config.seeds if any((i, seed) in pairs for i in ids)]
            for kind, pairs in missing.items()
        }
        if not any(seeds.values()):
            return
        batch = generator.encode(ids, [self.prompts[i] for i in ids])
        for seed in seeds["trajectory"]:
            yield "trajectory", seed, follow(generator, batch, self.sampler, seed, self.exits)
        if seeds["recovery"]:
            # A row that does not fit rides along with an empty response, and its record is dropped.
            rows = [self.gold_rows.get(i, [*self.prompts[i], generator.spec.text.eos_id]) for i in ids]
            recovery = Recovery(generator, batch, rows)
            for seed in seeds["recovery"]:
                yield "recovery", seed, recovery.attempt(self.config.recovery, self.sampler.guidance, seed)

    def _records(self, kind: str) -> list[dict[str, Any]]:
        made = self._logs[kind].read()
        return [made[pair] for pair in self._wanted[kind]]

    @cached_property
    def _settings(self) -> dict[str, Any]:
        evaluation = self.evaluation
        inputs = [self._keys, self._wanted, evaluation.config.precision, evaluation.task.record()]
        return {
            **evaluation.weights(evaluation.config.ema).source,
            "sampler": self.sampler.model_dump(),
            "problems": len(self.prompts),
            "seeds": self.config.seeds,
            "basis": evaluation.basis,
            "inputs": fingerprint(inputs),
        }

    def is_summarized(self) -> bool:
        """On any device, so that a login node can tell."""
        out = self.evaluation.out
        return (out / ANALYSIS_FILE).exists() and read_analysis(out)["settings"] == self._settings

    def summarize(self) -> None:
        """Write analysis.json, once all workers have generated, unless it is current."""
        if self.is_summarized():
            return
        config, task = self.config, self.evaluation.task
        analysis: dict[str, Any] = {"task": task.name, "rule": task.rule, **self._hardware}
        analysis["settings"] = self._settings
        if config.trajectory:
            analysis["trajectory"] = summarize_trajectory(task, self._records("trajectory"), self.exits)
        if config.recovery:
            analysis["recovery"] = {
                **summarize_recovery(task, self._records("recovery"), config.recovery),
                "problems_too_long": len(self.prompts) - len(self.gold_rows),
            }
        write_analysis(self.evaluation.out, analysis)
