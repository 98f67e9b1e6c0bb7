"""The jobs that a run still needs, in order, and what each asks of the cluster."""

from dataclasses import dataclass

from flowlm.evaluation.report.page import REPORT_FILE
from flowlm.model_folder import read_spec
from flowlm_launch.cluster.record import Record
from flowlm_launch.cluster.settings import ArrayStage, Cluster, Stage
from flowlm_launch.eval_stage import is_evaluated
from flowlm_launch.experiment import Experiment


@dataclass(frozen=True)
class Job:
    stage: str
    arguments: list[str]  # of `flowlm`
    settings: Stage
    cpus: int  # of one process
    gpus: int = 0  # of one node
    nodes: int = 1
    processes: int = 1  # on one node
    tasks: int = 1  # more than one: a job array
    resumes: bool = True  # whether another attempt at a time limit would get further


def _is_exported(experiment: Experiment) -> bool:
    folder = experiment.folder
    if not (experiment.is_trained() and folder.model.exists() and (status := folder.status())):
        return False
    spec, source = read_spec(folder.model)
    return spec == experiment.spec and source["step"] == status["step"]


def _shards_to_share(experiment: Experiment) -> int:
    """All shards, or 0 if the cache that the compute nodes will look for is known to be whole."""
    jobs = experiment.cache_jobs()
    # Until the first checkpoint, `auto` may mean another precision, and so another cache, on this node.
    is_known = experiment.recipe.cache.precision != "auto" or experiment.folder.status() is not None
    if is_known and not any(job.shards.missing() for job in jobs):
        return 0
    return sum(len(job.shards) for job in jobs)


def remaining_jobs(experiment: Experiment, cluster: Cluster, array_limit: int | None) -> list[Job]:
    """Leaves a stage out only where that holds on any device. Each job needs the one before it."""
    recipe = str(Record(experiment.folder.path).recipe)
    cpus, gpus = cluster.cpus_per_gpu, cluster.gpus_per_node

    def array(stage: str, settings: ArrayStage, most_tasks: int) -> Job:
        tasks = max(
            1, min(settings.tasks, most_tasks, settings.tasks if array_limit is None else array_limit)
        )
        own = settings.gpus or gpus
        return Job(stage, [stage, recipe], settings, cpus * max(1, own), own, tasks=tasks)

    jobs = []
    is_prepared = experiment.tokens_folder.exists()
    if not is_prepared:
        prepare = cluster.prepare
        arguments = ["prepare", recipe, "--check-prompts"]
        jobs.append(Job("prepare", arguments, prepare, prepare.cpus or cpus, resumes=False))

    if experiment.has_cache() and not (is_prepared and experiment.is_trained()):
        shards = _shards_to_share(experiment) if is_prepared else cluster.cache.tasks
        jobs += [array("cache", cluster.cache, shards)] if shards else []

    is_exported = is_prepared and _is_exported(experiment)
    if not is_exported:
        train = cluster.train
        jobs.append(Job("train", ["train", recipe], train, cpus, gpus, train.nodes, max(1, gpus)))

    if experiment.evaluation_names() and not (is_exported and is_evaluated(experiment)):
        jobs.append(array("eval", cluster.eval, cluster.eval.tasks))
        if jobs[-1].tasks > 1:
            # Samples are filed under the type of device that made them, so scoring needs a GPU too.
            jobs.append(Job("score", ["eval", recipe], cluster.eval, cpus, min(1, gpus)))

    if jobs or not (experiment.folder.path / REPORT_FILE).exists():
        arguments = ["report", str(experiment.folder.path)]
        jobs.append(Job("report", arguments, cluster.prepare, cpus, resumes=False))
    return jobs
