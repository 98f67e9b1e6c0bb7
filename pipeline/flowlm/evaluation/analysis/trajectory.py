"""One run over the whole master grid, decoded at several exits and compared with where it ends."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowlm.methods.elf_generator import ElfGenerator, PromptBatch
from flowlm.methods.elf_sampling import SamplerConfig


def euler_sampler(config: SamplerConfig) -> SamplerConfig:
    """Only Euler steps have an endpoint to converge on, and a power grid is no prefix of a longer one."""
    grid = "logit_normal" if config.early_stop and config.grid == "power" else config.grid
    return config.model_copy(update={"renoise": False, "grid": grid})


def exit_states(
    generator: ElfGenerator, batch: PromptBatch, config: SamplerConfig, seed: int, exits: Sequence[int]
) -> tuple[list[float], list[Tensor]]:
    """Each exit's time and decoder input. NFE N takes prediction N - 1; the last exit, the final state."""
    sampler = generator.sampler
    grid = config.master_times(generator.spec.path, seed)
    times, states = [], []
    with generator.running():
        points = sampler.walk(batch.prompts, config, grid, generator.noise_source(batch, seed))
        for nfe, point in enumerate(points, start=2):
            if nfe in exits[:-1]:
                times.append(point.level)
                states.append(point.prediction)
        endpoint = sampler.endpoint(point, config.model_copy(update={"early_stop": False}))
    return [*times, 1.0], [*states, endpoint]


def settling_exits(tokens: np.ndarray) -> np.ndarray:
    """For tokens [exits, ...]: the index of the first exit from which each position no longer changes."""
    stays = np.logical_and.accumulate((tokens == tokens[-1])[::-1])
    return len(tokens) - stays.sum(0)


def follow(
    generator: ElfGenerator, batch: PromptBatch, config: SamplerConfig, seed: int, exits: Sequence[int]
) -> list[dict[str, Any]]:
    """A record for each problem. Its lists run over the exits, but `settles` over the endpoint's tokens."""
    sampler, spec = generator.sampler, generator.spec
    times, states = exit_states(generator, batch, config, seed, exits)
    # The prompt is pinned, and so adds nothing to the squared error.
    response_size = (spec.canvas - batch.lengths) * spec.shape.latent_width
    text_errors, reg_errors, canvases, margins = [], [], [], []
    with generator.running():
        for state in states:
            error = sampler.split(state - states[-1])
            text_errors.append(np.sqrt(error.text.square().sum((1, 2)).cpu().numpy() / response_size))
            if error.reg is not None:
                reg_errors.append(error.reg.square().mean(1).sqrt().tolist())
            ids, leads = sampler.decode(state, config.guidance)
            canvases.append(ids.cpu())
            margins.append(leads.cpu().numpy())
    responses = [generator.read(batch, canvas) for canvas in canvases]
    settles = settling_exits(torch.stack(canvases).numpy())

    records = []
    for row, start in enumerate(batch.lengths):
        made = [at_exit[row] for at_exit in responses]
        through_eos = [slice(start, start + len(each.ids) + each.ended) for each in made]
        records.append(
            {
                "t": times,
                "response": [each.text for each in made],
                "same_tokens": [each.ids == made[-1].ids for each in made],
                "text_error": [float(errors[row]) for errors in text_errors],
                "reg_error": [errors[row] for errors in reg_errors],
                "margin": [float(m[row, span].min()) for m, span in zip(margins, through_eos, strict=True)],
                "settles": settles[row, through_eos[-1]].tolist(),
            }
        )
    return records
