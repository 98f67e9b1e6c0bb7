"""`flowlm submit`: check a recipe, and queue what is left of it and of the runs that it starts from."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from flowlm.data.tables import is_on_hub
from flowlm.errors import FlowlmError
from flowlm.evaluation.tasks import download_task
from flowlm.progress import say
from flowlm.storage import write_text
from flowlm_launch import stages
from flowlm_launch.cluster import scheduler
from flowlm_launch.cluster.jobs import Job, remaining_jobs
from flowlm_launch.cluster.record import Record, Submitted
from flowlm_launch.cluster.scripts import render
from flowlm_launch.cluster.settings import Cluster
from flowlm_launch.experiment import Experiment


class _Plan(NamedTuple):
    experiment: Experiment
    record: Record
    scripts: list[tuple[Job, str]]


def _checked_runs(experiment: Experiment, *, pin: bool) -> list[Experiment]:
    """In the order of training."""
    runs: list[Experiment] = []
    run: Experiment | None = experiment
    while run is not None:
        if any(run.folder == later.folder for later in runs):
            raise FlowlmError(f"init: {run.folder.path} starts from a run that starts from it")
        run.check_resume()
        run.check_evaluations()
        run.check()
        runs.insert(0, run)
        run = run.earlier(pin=pin)
    return runs


def _fetch(experiment: Experiment) -> None:
    """Everything that a node without a network would miss in the Hugging Face cache."""
    experiment.download_models()
    for config in experiment.recipe.eval.values():
        download_task(config)
    if any(map(is_on_hub, experiment.recipe.data.sources)) and not experiment.tokens_folder.exists():
        say("Preparing here, since the corpus is on the Hub and the compute nodes are offline")
        stages.prepare(experiment)


def _plan(experiment: Experiment, cluster: Cluster, array_limit: int | None, awaits_weights: bool) -> _Plan:
    folder, init = experiment.folder, experiment.recipe.init
    status = folder.status()
    if status is None and init is not None and not awaits_weights:
        init.assets(folder.path)
    if experiment.tokens_folder.exists():
        experiment.check_prompts()
        if status is not None:
            folder.refuse_changes(status["settings"], experiment.settings())
    record = Record(folder.path)
    jobs = remaining_jobs(experiment, cluster, array_limit)
    return _Plan(experiment, record, [(job, render(job, cluster, record)) for job in jobs])


def _will_train(plan: _Plan) -> bool:
    return any(job.stage == "train" for job, _ in plan.scripts)


def _plans(
    runs: Sequence[Experiment], cluster: Cluster, array_limit: int | None, awaits_weights: bool = False
) -> list[_Plan]:
    plans = []
    for run in runs:
        plans.append(_plan(run, cluster, array_limit, awaits_weights))
        awaits_weights = _will_train(plans[-1])
    return plans


def print_scripts(experiment: Experiment, cluster: Cluster) -> None:
    """Needs no Slurm, and leaves the output folder alone."""
    array_limit = None
    try:
        array_limit = scheduler.array_limit()
    except FlowlmError:
        say("Slurm does not answer here, so the arrays are not fitted to its limit")
    for plan in _plans(_checked_runs(experiment, pin=False), cluster, array_limit):
        if not plan.scripts:
            say(f"{plan.record.run}: every stage is finished")
        for job, script in plan.scripts:
            print(f"# ==> {plan.record.script(job.stage)} <==\n{script}")


def _with_cancel_hint(jobs: Iterable[Submitted]) -> str:
    jobs = list(jobs)
    names = ", ".join(f"{job.stage} (job {job.id})" for job in jobs)
    return f"{names}; before submitting again, let that end or `scancel {' '.join(job.id for job in jobs)}`"


def _training_in_queue(runs: Sequence[Experiment]) -> tuple[int, list[str]]:
    """How many of the first runs an earlier submission takes care of, and the job that trains their last."""
    for index in reversed(range(len(runs))):
        record = Record(runs[index].folder.path)
        if jobs := record.in_queue():
            training = [job.id for job in jobs if job.stage == "train"]
            if index == len(runs) - 1 or not training:
                raise FlowlmError(f"{record.run} is already in the queue: {_with_cancel_hint(jobs)}")
            say(f"{record.run} is already in the queue; training will wait for job {training[0]}")
            return index + 1, training
    return 0, []


def _queue(plan: _Plan, earlier: Experiment | None, weights_from: list[str], queued: list[Submitted]) -> None:
    """Adds to `queued` as it goes, so that a refusal can name what went before."""
    record, first = plan.record, len(queued)
    write_text(record.recipe, plan.experiment.recipe.to_yaml())
    for job, script in plan.scripts:
        after = [before.id for before in queued[first:][-1:]] + (weights_from if job.stage == "train" else [])
        write_text(record.script(job.stage), script)
        try:
            job_id = scheduler.submit(record.script(job.stage), after)
        except FlowlmError as error:
            so_far = f"already queued: {_with_cancel_hint(queued)}" if queued else "nothing was queued"
            raise FlowlmError(f"Slurm refused {record.script(job.stage)} ({error}); {so_far}") from error
        queued.append(Submitted(job.stage, job_id, record.job_name(job.stage), job.tasks))
        record.write(queued[first:], earlier.folder.path if earlier else None)
        array = f", an array of {job.tasks}" if job.tasks > 1 else ""
        print(f"{record.run.name}: {job.stage} is job {job_id}{array}", flush=True)


def submit(experiment: Experiment, cluster: Cluster) -> None:
    array_limit = scheduler.array_limit()
    runs = _checked_runs(experiment, pin=True)
    with ExitStack() as locks:
        for run in runs:
            locks.enter_context(Record(run.folder.path).lock())
        start, weights_from = _training_in_queue(runs)
        for run in runs[start:] if cluster.offline else ():
            _fetch(run)
        queued: list[Submitted] = []
        earlier = runs[start - 1] if start else None
        for plan in _plans(runs[start:], cluster, array_limit, awaits_weights=bool(weights_from)):
            if plan.scripts:
                _queue(plan, earlier, weights_from, queued)
            else:
                say(f"{plan.record.run}: every stage is finished")
            weights_from = (
                [job.id for job in queued if job.stage == "train"][-1:] if _will_train(plan) else []
            )
            earlier = plan.experiment
