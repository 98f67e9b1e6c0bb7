"""The training loop. It resumes, steps, logs, saves and stops, and knows no diffusion mathematics."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from flowlm.compilation import compiled
from flowlm.compile_cache import CompileCache
from flowlm.devices import device_name, use_tf32_with
from flowlm.errors import FlowlmError
from flowlm.methods.interface import Method
from flowlm.models.attention import attending_with
from flowlm.progress import progress, say
from flowlm.randomness import derive_seed
from flowlm.stopping import Stopped, StopRequest
from flowlm.training.checkpoints import (
    Checkpoint,
    CheckpointWriter,
)
from flowlm.training.engine import Engine
from flowlm.training.job import Job, Progress
from flowlm.training.metrics import MetricsFile, peak_memory_gb, peak_tflops
from flowlm.training.micro_batch import find_micro_batch
from flowlm.training.optimizer import ShardedOptimizer
from flowlm.training.ranks import Ranks
from flowlm.training.stepper import Split, StepResult, take_step, validation_losses


def _start_method(job: Job, checkpoint: Checkpoint | None, state: Progress) -> Method:
    torch.manual_seed(derive_seed(job.seed, "init"))
    method = job.build_method(state.planned_steps)
    if checkpoint is None:
        job.initialize(method)
    else:
        method.load_state_dict(checkpoint.whole())
    return method


def _micro_batch(job: Job, ranks: Ranks, method: Method, split: Split, state: Progress) -> int:
    """Free memory varies, so a resume on the same layout takes what `auto` found before."""
    config, known = job.config, state.micro_batch_by_layout
    if config.micro_batch != "auto":
        return config.micro_batch
    modes = config.model_dump(include={"zero_stage", "compile", "attention", "activation_checkpointing"})
    layout = f"{ranks.count} x {sorted(set(ranks.gather(device_name(ranks.device))))}, {modes}"
    if layout not in known:
        known[layout] = find_micro_batch(
            method, split, config.global_batch, len(job.optimizer.ema), config.zero_stage, ranks
        )
    say(f"Micro-batch: {known[layout]} rows")
    return known[layout]


def _start_engine(
    job: Job, ranks: Ranks, method: Method, checkpoint: Checkpoint | None, state: Progress
) -> Engine:
    optimizer = ShardedOptimizer(method.parameters(), job.optimizer, job.precision)
    engine = Engine(method, optimizer, job.config.zero_stage, ranks)
    if checkpoint is not None:
        checkpoint.restore(optimizer)
        optimizer.updates = state.updates
    return engine


def _checkpoint_writer(job: Job, ranks: Ranks) -> tuple[CheckpointWriter, Callable[[], set[int]]]:
    """The writer, and a way to ask which steps must be saved whatever `save_every` is."""
    config = job.config

    def pinned() -> set[int]:
        at_epochs = {int(epoch * job.steps_per_epoch) for epoch in config.keep_epochs}
        periodic = range(0, job.steps + 1, config.keep_every) if config.keep_every else ()
        return {*at_epochs, *periodic, *job.folder.pinned_steps(job.steps_per_epoch)}

    writer = CheckpointWriter(
        job.folder.checkpoints,
        ranks,
        config.keep_last,
        is_kept=lambda step: step in pinned(),
        on_saved=job.note_saved,
    )
    return writer, lambda: {job.steps, *ranks.first(pinned)}


def _record(
    job: Job,
    ranks: Ranks,
    state: Progress,
    result: StepResult,
    lr: float,
    seconds: float,
    usual_seconds: float,
) -> dict[str, Any]:
    tflops = result.flops / seconds / ranks.count / 1e12
    peak = job.config.peak_tflops or peak_tflops(ranks.device)
    return {
        "step": state.step,
        "epoch": state.step / job.steps_per_epoch,
        **result.losses,
        "grad_norm": result.gradient_norm,
        "lr": lr,
        "skipped_steps": state.step - state.updates,
        "rows_per_s": job.config.global_batch / seconds,
        "tflops_per_device": tflops,
        "mfu": tflops / peak if peak else None,
        "data_wait_s": result.data_wait_seconds,
        "peak_memory_gb": peak_memory_gb(ranks.device),
        "device_hours": state.device_seconds / 3600,
        "eta_s": (job.steps - state.step) * usual_seconds,
    }


def _measure(
    job: Job, engine: Engine, validation: Split | None, step: int, is_stopping: bool
) -> dict[str, float]:
    """Validation loss and generation accuracy, where they are due."""

    def is_due(every: int | None) -> bool:
        return every is not None and (step % every == 0 or step == job.steps)

    figures: dict[str, float] = {}
    optimizer = engine.optimizer
    if validation is not None and is_due(job.config.validate_every):
        figures |= validation_losses(engine, validation, job.seed)
    if job.evaluate is not None and is_due(job.config.eval_every) and not is_stopping:
        figures |= job.evaluate(step, lambda kind: optimizer.partition.assemble(optimizer.shards[kind]))
    return figures


def train(job: Job, ranks: Ranks, checkpoint: Checkpoint | None) -> None:
    """Train to the last step and leave its checkpoint. On a stop request, save and raise `Stopped`."""
    config = job.config
    state = Progress(job.steps, job.steps_per_epoch)
    if checkpoint is not None:
        saved = checkpoint.state["progress"]
        ranks.first(lambda: job.note_saved(saved["step"]))
        if saved["step"] == job.steps:
            return
        state = Progress(**saved)
        say(f"Resuming from step {state.step}")

    use_tf32_with(job.precision)
    splits = job.open_splits()
    compile_cache = CompileCache(job.compile_cache, ranks.device)
    if config.compile:
        compile_cache.load()
    # Micro-batches have two sizes, and the first and last ranks see both between them.
    keeps_kernels = config.compile and ranks.rank in (0, ranks.count - 1)
    with ExitStack() as cleanup:
        stop = cleanup.enter_context(StopRequest(config.time_limit_minutes, config.stop_margin_seconds))
        method = _start_method(job, checkpoint, state)
        cleanup.enter_context(compiled(config.compile, varying_rows=method.has_varying_rows))
        cleanup.enter_context(attending_with(config.attention))
        micro_batch = _micro_batch(job, ranks, method, splits["train"], state)
        splits = {name: split.in_micro_batches(micro_batch) for name, split in splits.items()}
        engine = _start_engine(job, ranks, method, checkpoint, state)
        cleanup.callback(engine.close)
        writer, pinned_steps = _checkpoint_writer(job, ranks)
        must_save = pinned_steps()
        cleanup.callback(writer.wait)
        writer.allocate(engine.optimizer)
        metrics = None
        if ranks.is_first:
            metrics = cleanup.enter_context(closing(MetricsFile(job.folder.metrics, state.step)))
        remaining = range(state.step, job.steps)
        batches = cleanup.enter_context(
            closing(splits["train"].training_batches(engine.method, job.seed, remaining, config.global_batch))
        )
        bar = cleanup.enter_context(progress(label="train", unit="step", total=job.steps, done=state.step))
        recent: deque[float] = deque(maxlen=51)
        usual_seconds = 0.0

        def wants_stop(step_seconds: float) -> bool:
            """After a failed save too: training on would put ever more at risk."""
            return stop.is_due(step_seconds) or writer.has_failed()

        for number in remaining:
            started = time.perf_counter()
            lr = job.optimizer.learning_rate(number, state.steps_per_epoch, state.planned_steps)
            result = take_step(engine, batches, lr, partial(wants_stop, usual_seconds))
            recent.append(time.perf_counter() - started)
            usual_seconds = statistics.median_low(recent)  # steps that compile do not count
            is_finite = math.isfinite(result.gradient_norm)
            state.step, state.updates = number + 1, engine.optimizer.updates
            state.nonfinite_in_a_row = 0 if is_finite else state.nonfinite_in_a_row + 1
            state.device_seconds += recent[-1] * ranks.count
            is_stopping = result.stop and state.step < job.steps

            record = _record(job, ranks, state, result, lr, recent[-1], usual_seconds)
            is_logged = state.step % config.log_every == 0 or state.step == job.steps or not is_finite
            if metrics and is_logged:
                metrics.write(record)
            bar.set_postfix(loss=f"{result.losses['loss']:.3f}", refresh=False)
            bar.update()

            if state.nonfinite_in_a_row >= config.max_nonfinite_steps:
                raise FlowlmError(
                    f"the gradient was not finite for {state.nonfinite_in_a_row} steps in a row, up to step "
                    f"{state.step}; none of them changed the weights or a checkpoint"
                )
            if is_stopping or state.step in must_save or (state.step % config.save_every == 0 and is_finite):
                if metrics:
                    metrics.commit()
                writer.save(
                    state.step, engine.optimizer, {"progress": asdict(state), "settings": job.settings}
                )
                if keeps_kernels:
                    compile_cache.save()
                must_save = pinned_steps()  # a later run may have asked for more

            # After the save, so that a slow or failing evaluation cannot cost it.
            figures = _measure(job, engine, splits.get("validation"), state.step, result.stop)
            if metrics and figures:
                metrics.write(record | figures)
            if metrics and (figures or is_logged):
                job.mirror(record | figures)
            if is_stopping:
                raise Stopped(f"stopped at step {state.step} of {job.steps}; the same command continues")
