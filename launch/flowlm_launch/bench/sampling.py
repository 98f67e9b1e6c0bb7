"""An evaluation's generation, against a plain eager loop that encodes the prompts anew for each seed."""

from functools import partial
from typing import Any

import numpy as np
import torch

from flowlm.evaluation.generation import SampleLog, generate_missing
from flowlm.methods.elf_generator import ElfGenerator, ElfSpec
from flowlm.methods.elf_sampling import ElfSampler, SamplerConfig
from flowlm.models.elf import ElfNetwork
from flowlm.models.flops import elf_pass_flops, linear_flops
from flowlm_launch.bench.options import BenchOptions
from flowlm_launch.bench.timing import rates, timed
from flowlm_launch.bench.workload import workload


def plain_samples(
    generator: ElfGenerator,
    network: ElfNetwork,
    prompts: dict[str, list[int]],
    config: SamplerConfig,
    seed: int,
) -> list[list[int]]:
    """fp32 weights under autocast, and a row's logits at once. `generator` lends its encoder and noise."""
    spec = generator.spec
    sampler = ElfSampler(network, spec.path, spec.canvas)
    batch = generator.encode(list(prompts), list(prompts.values()))
    with torch.no_grad():
        times, noise = config.times(spec.path, seed), generator.noise_source(batch, seed)
        for point in sampler.walk(batch.prompts, config, times, noise):
            last = point
        states, head = (
            sampler.decoder_states(sampler.endpoint(last, config), config.guidance),
            network.token_head,
        )
        classes = torch.stack([head.out(head.features(row)).argmax(-1) for row in states])
    return [made.ids for made in generator.read(batch, head.token_of_class[classes])]


def measure_sampling(options: BenchOptions) -> dict[str, Any]:
    """A row is one sample."""
    on_gpu = torch.cuda.is_available()
    rows, seeds = 16 if on_gpu else 1, range(options.seeds or (16 if on_gpu else 1))
    with workload(options, rows) as load:
        load.write_frozen_weights("encoder")
        spec, config, network = load.experiment.spec, load.recipe.sampler, load.student().network
        assert isinstance(spec, ElfSpec)
        # As in an evaluation, only a GPU compiles.
        compile = on_gpu and load.recipe.train.compile
        generator = ElfGenerator(
            spec, load.folder, network.state_dict(), load.device, load.precision, compile
        )
        tokens = load.tokens.read(np.arange(rows))
        prompts = {str(row): tokens.ids[row, : tokens.prompt_len[row]].tolist() for row in range(rows)}

        def fast(name: str, config: SamplerConfig, seeds: range) -> None:
            generate_missing(lambda: generator, prompts, {config: SampleLog(load.folder / name)}, seeds, rows)

        def plain(config: SamplerConfig, seeds: range) -> None:
            for seed in seeds:
                plain_samples(generator, network, prompts, config, seed)

        forward, _ = elf_pass_flops(spec.shape, spec.canvas)
        flops = config.network_calls * forward + spec.canvas * linear_flops(network.token_head)
        brief = config.model_copy(update={"nfe": 3})
        fast("warm-up", brief, range(1))
        timing = timed(partial(fast, "timed", config, seeds), load.device)
        results = rates(rows * len(seeds), flops, timing, load.device)
        if on_gpu:
            plain(brief, range(1))
        baseline = timed(partial(plain, config, seeds), load.device)
    return {
        **results,
        "nfe": config.nfe,
        "seeds": len(seeds),
        "batch": rows,
        "plain_rows_per_s": rows * len(seeds) / baseline.seconds,
        "speed_up": baseline.seconds / timing.seconds,
        "speed_up_by_cpu_time": baseline.cpu_seconds / timing.cpu_seconds,
    }
