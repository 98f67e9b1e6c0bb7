"""The stages, each spread over this machine's devices, and `run`, which does them in order."""

import gc
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from flowlm.errors import FlowlmError, suggest
from flowlm.evaluation.likelihood import likelihood_line
from flowlm.progress import say
from flowlm_launch.commands.report import report
from flowlm_launch.eval_stage import (
    analyses,
    evaluations,
    find_subject,
    likelihoods,
    score_and_print,
    warn_if_not_held_out,
)
from flowlm_launch.experiment import Experiment
from flowlm_launch.launchers import is_launched, launch, local_rank_count, rank_and_count
from flowlm_launch.paper_departures import record_departures
from flowlm_launch.train_stage import check_training, train_stage
from flowlm_prep.cache import bad_shards
from flowlm_prep.cache import cache as write_cache
from flowlm_prep.report import describe


class Share(NamedTuple):
    """One task of a job array."""

    task: int = 0
    tasks: int = 1

    def worker(self) -> tuple[int, int]:
        """This rank among all workers. A task's items are the same however many ranks it has."""
        rank, ranks = rank_and_count()
        return self.task + self.tasks * rank, self.tasks * ranks

    def arguments(self) -> list[str]:
        return [f"--task={self.task}", f"--tasks={self.tasks}"]


def _spread(stage: str, experiment: Experiment, ranks: int | None, options: Sequence[str] = ()) -> bool:
    """Run the stage in one process for each device. False if this process should do the work itself."""
    if is_launched() or (count := local_rank_count(ranks)) == 1:
        return False
    with tempfile.TemporaryDirectory(prefix="flowlm-") as folder:
        recipe = Path(folder) / "recipe.yaml"
        recipe.write_text(experiment.recipe.to_yaml(), encoding="utf-8")
        launch([stage, str(recipe), *options], count)
    return True


def prepare(experiment: Experiment) -> None:
    data = experiment.recipe.data
    if "\\n" in data.prompt_template + data.response_template:
        say("Note: a template holds a backslash and an n. For a line break, write $'...' in the shell")
    is_reused = experiment.tokens_folder.exists()
    tokens = experiment.prepare()
    if is_reused:
        say(describe(tokens.report))
    tokens.damaged_files()  # noted once here, so that no rank has to read them through
    sizes = ", ".join(f"{len(split):,} {name} rows" for name, split in tokens.splits.items())
    say(f"Tokens: {sizes} in {tokens.folder}")


def cache(experiment: Experiment, ranks: int | None, share: Share | None = None) -> None:
    share = share or Share()
    jobs = experiment.cache_jobs()
    has_gaps = any(job.shards.missing() for job in jobs)
    if not (has_gaps and _spread("cache", experiment, ranks, share.arguments())):
        write_cache(jobs, *share.worker())
    if not is_launched():
        for job in jobs:
            done = len(job.shards) - len(job.shards.missing())
            say(f"Features: {done} of {len(job.shards)} shards in {job.shards.folder}")


def verify(experiment: Experiment, share: Share | None) -> None:
    if not experiment.tokens_folder.exists():
        raise FlowlmError(f"there is nothing to verify: {experiment.tokens_folder} has not been prepared")
    if damaged := experiment.tokens.damaged_files(reread=True):
        raise FlowlmError(
            f"damaged: {', '.join(map(str, damaged))}; `flowlm prepare` rebuilds the token shards"
        )
    faults = bad_shards(experiment.cache_jobs(), *(share or Share()).worker())
    for path, fault in faults.items():
        print(f"{fault}: {path}")
    if faults:
        raise FlowlmError(
            f"{len(faults)} bad shard{'s' * (len(faults) > 1)}; `flowlm cache` rebuilds only those"
        )
    print("Every shard matches its checksum.")


def train(experiment: Experiment, ranks: int | None) -> None:
    if not _spread("train", experiment, ranks):
        train_stage(experiment)
    if not is_launched():
        say(f"Model: {experiment.folder.model}")


def evaluate(
    experiment: Experiment,
    ranks: int | None,
    share: Share | None = None,
    only: Sequence[str] = (),
    model: str | None = None,
    step: int | None = None,
) -> None:
    """A share of an array, or a rank of a launcher, only generates; a plain call then scores."""
    scores = share is None and rank_and_count()[1] == 1
    if not experiment.evaluation_names():
        say("The recipe has no evaluation")
    for name in only:
        if name not in (names := experiment.evaluation_names()):
            raise FlowlmError(f"the recipe has no evaluation '{name}'; {suggest(name, names)}")
    if scores:
        experiment.check_evaluations(only)
    subject = find_subject(experiment, model, step)
    chosen, bounds = evaluations(experiment, subject, only), likelihoods(experiment, subject, only)
    options = [f"--only={name}" for name in only] + (share or Share()).arguments()
    options += [
        f"--{name}={value}" for name, value in (("model", model), ("step", step)) if value is not None
    ]
    analysed = analyses(experiment, chosen)
    unfinished = [each for kind in (chosen, analysed, bounds) for each in kind if not each.is_generated()]
    if unfinished and not _spread("eval", experiment, ranks, options):
        for each in unfinished:
            each.generate(*(share or Share()).worker())
    if not scores:
        return
    for evaluation in chosen:
        score_and_print(evaluation)
        warn_if_not_held_out(experiment, evaluation)
        record_departures(experiment, evaluation)
    for analysis in analysed:
        analysis.summarize()
    for bound in bounds:
        print(f"{bound.name} - {likelihood_line(bound.score())}")


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def run(experiment: Experiment, ranks: int | None) -> None:
    if rank_and_count()[1] > 1:
        raise FlowlmError("`flowlm run` starts its own ranks; under a launcher, use `train`")
    local_rank_count(ranks)
    experiment.check_resume()
    experiment.check_evaluations()
    experiment.check()
    if earlier := experiment.earlier():
        say(f"First training {earlier.folder.path}, which this run starts from")
        run(earlier, ranks)
    prepare(experiment)
    experiment.check_prompts()
    check_training(experiment)
    if not experiment.is_trained():
        cache(experiment, ranks)
        _free_memory()
    train(experiment, ranks)
    _free_memory()
    evaluate(experiment, ranks)
    report([experiment.folder.path])
