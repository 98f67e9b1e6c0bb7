"""A job as the text of an sbatch script."""

import math
import re
import shlex
import sys
from pathlib import Path

from flowlm.errors import FlowlmError
from flowlm_launch.cluster.jobs import Job
from flowlm_launch.cluster.record import Record
from flowlm_launch.cluster.settings import Cluster

_OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}


def _directive(option: str) -> str:
    """sbatch reads these lines itself: it knows quotes, and expands nothing."""
    # A backslash in a log's name turns off %j, and a line break would end the comment.
    if "\\" in option or not option.isprintable():
        raise FlowlmError(f"Slurm cannot take a backslash or a control character in {option!r}")
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"[\w%@:,./=+-]*", value):
        value = '"' + value.replace('"', '\\"') + '"'
    return f"#SBATCH {name}{equals}{value}"


def _options(job: Job, cluster: Cluster, record: Record) -> list[str]:
    memory, gpu = cluster.memory_gb_per_cpu, f"gpu:{cluster.gpu_type}" if cluster.gpu_type else "gpu"
    values = {
        "job-name": record.job_name(job.stage),
        "output": record.log_pattern(job.stage, job.tasks),
        "open-mode": "append",
        "partition": job.settings.partition or cluster.partition,
        "account": cluster.account,
        "time": math.ceil(job.settings.hours * 60),
        "signal": job.resumes and f"B:USR1@{cluster.warning_seconds}",
        "array": job.tasks > 1 and f"0-{job.tasks - 1}",
        "nodes": job.nodes,
        "ntasks-per-node": job.processes,
        "cpus-per-task": job.cpus,
        "mem-per-cpu": memory and f"{math.ceil(memory * 1024)}M",
        # For the node and not for each task: NCCL needs every rank to see its neighbours' GPUs.
        "gres": job.gpus and f"{gpu}:{job.gpus}",
    }
    own = [f"--{name}={value}" for name, value in values.items() if value]
    return [*own, "--requeue", *cluster.sbatch_options, *job.settings.sbatch_options]


def _command(job: Job, cluster: Cluster, record: Record) -> str:
    supervisor = [sys.executable, "-P", "-m", "flowlm_launch.cluster.supervisor"]
    supervisor.append(f"--max-requeues={cluster.max_requeues}")
    if job.stage == "train":
        supervisor.append(f"--run={record.run}")
    python = [*cluster.container, cluster.python or sys.executable, "-P", "-m", "flowlm_launch"]
    step = shlex.join([*cluster.srun_options, *python, *job.arguments])
    share = f' --task="$SLURM_ARRAY_TASK_ID" --tasks={job.tasks}' if job.tasks > 1 else ""
    return f"exec {shlex.join(supervisor)} -- \\\n    {step}{share}"


def render(job: Job, cluster: Cluster, record: Record) -> str:
    env = {**(_OFFLINE if cluster.offline else {}), **cluster.env}
    lines = [
        "#!/bin/bash",
        *map(_directive, _options(job, cluster, record)),
        "",
        "set -eo pipefail",  # not -u, which the scripts of conda and of environment modules trip over
        *cluster.setup,
        *(f"export {name}={shlex.quote(str(value))}" for name, value in env.items()),
        f"cd {shlex.quote(str(Path.cwd()))}",  # the recipe's relative paths start there
        _command(job, cluster, record),
    ]
    return "\n".join(lines) + "\n"
