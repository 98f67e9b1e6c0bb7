"""LangFlow's bound on the likelihood of a corpus, and its loss by noise level."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveInt

from flowlm.config import Section
from flowlm.data.tokens import TokenSplit
from flowlm.devices import PrecisionChoice, local_device, normal_rows, resolve_precision, upload
from flowlm.diffusion.gamma import gumbel_curve
from flowlm.diffusion.likelihood import Solver
from flowlm.digests import fingerprint
from flowlm.errors import FlowlmError
from flowlm.evaluation.generation import SampleLog, even_batches
from flowlm.evaluation.runner import Weights
from flowlm.evaluation.scoring import read_scores, write_scores
from flowlm.methods.langflow_generator import LangFlowGenerator
from flowlm.methods.langflow_sampling import SelfConditioning
from flowlm.model_folder import open_generator
from flowlm.progress import progress
from flowlm.randomness import derive_rng, derive_seed

_CURVE_QUANTILES = np.concatenate([[0.001, 0.01], np.linspace(0.05, 0.95, 10), [0.99, 0.999]])
_LABELS = {
    "attached": "upper bound",
    "detached": "NOT a bound: the divergence ignores self-conditioning, as in the authors' first release",
    "off": "upper bound, without self-conditioning",
}


class LikelihoodSettings(Section):
    limit: PositiveInt | None = None  # rows, drawn at random from the whole corpus
    steps: PositiveInt = 128
    solver: Solver = "heun2"
    self_conditioning: SelfConditioning = "attached"
    seed: int = 42
    ema: float | None = Field(default=None, ge=0, lt=1)
    batch: PositiveInt = 16
    precision: PrecisionChoice = "fp32"  # a divergence summed over thousands of terms deserves it


@dataclass
class Likelihood:
    name: str
    settings: LikelihoodSettings
    corpus: Callable[[], TokenSplit]
    model: Path
    weights: Weights
    out: Path

    @cached_property
    def _tokens(self) -> TokenSplit:
        return self.corpus()

    @cached_property
    def row_ids(self) -> list[str]:
        order = derive_rng("likelihood rows").permutation(len(self._tokens))
        return [str(row) for row in order[: self.settings.limit]]

    def _record(self) -> dict[str, Any]:
        own = self.settings.model_dump(include=set(LikelihoodSettings.model_fields) - {"batch", "ema"})
        return {
            **self.weights.source,
            **own,
            "inputs": fingerprint([self.weights.identity, self._tokens.checksum]),
        }

    @cached_property
    def _log(self) -> SampleLog:
        key = [
            self._record() | {"limit": None},
            resolve_precision(self.settings.precision),
            local_device().type,
        ]
        return SampleLog(self.out / ".parts" / fingerprint(key))

    def _missing(self) -> set[str]:
        return set(self.row_ids) - {row for row, _ in self._log.read()}

    def is_generated(self) -> bool:
        return not self._missing()

    def is_scored(self) -> bool:
        return (self.out / "scores.json").exists() and read_scores(self.out).get("settings") == self._record()

    def _measure(self, generator: LangFlowGenerator, row_ids: list[str]) -> list[dict[str, Any]]:
        settings, sampler, device = self.settings, generator.sampler, generator.device
        ids = upload(self._tokens.read(np.array(row_ids, dtype=np.int64)).ids, device)
        draws = itertools.count()

        def noise() -> torch.Tensor:
            draw = next(draws)
            seeds = [derive_seed(settings.seed, "likelihood", draw, row) for row in row_ids]
            return normal_rows(seeds, ids.shape[1] * generator.spec.shape.width, device).view(*ids.shape, -1)

        mode, levels = settings.self_conditioning, sampler.gammas(_CURVE_QUANTILES)
        curve = torch.stack(
            [sampler.token_losses(ids, noise(), gamma, mode).mean(1) for gamma in levels], dim=1
        )
        start_noise = noise()
        gammas = sampler.gammas(np.linspace(0, 1, settings.steps + 1))
        noises = itertools.chain([start_noise], (noise() for _ in itertools.count()))
        everywhere = torch.ones_like(ids, dtype=torch.bool)
        bound = sampler.bound(ids, everywhere, noises.__next__, gammas[0], gammas, settings.solver, mode)
        # The ODE barely moves most of the start's noise, whose energy is then most of the prior term's
        # variance. Its excess over the expected has mean zero, so taking it out leaves the bound as it is.
        bound = bound._replace(prior=bound.prior - (start_noise.double().square() - 1).sum((1, 2)) / 2)
        schedule = {"gamma": levels, "gumbel": sampler.network.gumbel().tolist()}
        rows = zip(row_ids, torch.stack(bound, dim=1).tolist(), curve.tolist(), strict=True)
        return [
            {"id": row, "seed": settings.seed, "terms": terms, "ce": ce, **schedule}
            for row, terms, ce in rows
        ]

    def generate(self, worker: int = 0, workers: int = 1) -> None:
        """This worker's share of the rows that are not measured yet."""
        missing = self._missing()
        batches = [
            b for b in even_batches(self.row_ids[worker::workers], self.settings.batch) if missing & set(b)
        ]
        if not batches:
            return
        generator = open_generator(self.model, self.weights.load(), precision=self.settings.precision)
        if not isinstance(generator, LangFlowGenerator):
            raise FlowlmError(f"likelihood.{self.name}: {self.model} is not a LangFlow model")
        spec, tokens = generator.spec, self._tokens
        if (spec.shape.vocabulary, spec.canvas) != (tokens.vocabulary.size, tokens.canvas):
            raise FlowlmError(
                f"likelihood.{self.name}: {self.model} has another tokenizer or canvas than the recipe"
            )
        with (
            generator.running(),
            progress(label="likelihood", unit="row", total=sum(map(len, batches))) as bar,
        ):
            for batch in batches:
                self._log.add(row for row in self._measure(generator, batch) if row["id"] in missing)
                bar.update(len(batch))

    def score(self) -> dict[str, Any]:
        """Once all have measured. The standard error is over rows, so it includes the probes' noise."""
        measured, canvas = self._log.read(), self._tokens.canvas
        rows = [measured[row, self.settings.seed] for row in self.row_ids]
        terms = np.array([row["terms"] for row in rows])
        totals = terms.sum(1)
        nats = float(totals.mean())
        error = float(totals.std(ddof=1) / math.sqrt(len(rows))) if len(rows) > 1 else None
        gamma, gumbel = rows[0]["gamma"], rows[0]["gumbel"]
        scores = {
            "task": "likelihood",
            "kind": _LABELS[self.settings.self_conditioning],
            "rows": len(rows),
            "metrics": {
                "perplexity": math.exp(min(nats / canvas, 700)),
                "nats_per_token": nats / canvas,
                "nats_per_row": nats,
            },
            "standard_error": {"nats_per_token": error and error / canvas, "nats_per_row": error},
            "nats_per_row_by_term": dict(
                zip(("reconstruction", "flow", "prior"), terms.mean(0).tolist(), strict=True)
            ),
            "gumbel": dict(zip(("location", "scale", "entropy"), gumbel, strict=True)),
            "loss_by_gamma": {
                "gamma": gamma,
                "measured": np.mean([row["ce"] for row in rows], axis=0).tolist(),
                "fitted": gumbel_curve(torch.tensor(gamma), torch.tensor(gumbel)).tolist(),
            },
            "settings": self._record(),
        }
        write_scores(self.out, scores)
        return scores


def likelihood_line(scores: dict[str, Any]) -> str:
    metrics, error = scores["metrics"], scores["standard_error"]["nats_per_token"]
    nats = f"{metrics['nats_per_token']:.4f}{f' +- {error:.4f}' if error else ''} nats a token"
    return f"perplexity {metrics['perplexity']:.3f}, {nats} ({scores['kind']}); {scores['rows']} rows"
