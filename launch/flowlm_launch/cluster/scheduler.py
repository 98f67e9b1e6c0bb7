"""Slurm's commands. None needs accounting (sacct), which a site may lack."""

import os
import re
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from flowlm.errors import FlowlmError

# The rest of Slurm's variables describe the allocation that the user may be submitting from.
_CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")


class Queued(NamedTuple):
    """A job that has not ended, or a part of a job array."""

    state: str
    reason: str


def _call(*command: str, env: Mapping[str, str] | None = None) -> str:
    # A user's SQUEUE_STATES or SQUEUE_PARTITION would hide jobs.
    env = {name: value for name, value in (env or os.environ).items() if not name.startswith("SQUEUE_")}
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise FlowlmError(f"there is no `{command[0]}` here; run this on a Slurm login node") from None
    if done.returncode:
        raise FlowlmError("; ".join(done.stderr.strip().splitlines()) or f"{command[0]} failed")
    return done.stdout


def submit(script: Path, after: Sequence[str]) -> str:
    """Queue the script to start once the jobs `after` have succeeded, and return its id."""
    env = {
        name: value
        for name, value in os.environ.items()
        if name in _CLIENT_VARIABLES or not name.startswith(("SLURM_", "SRUN_"))
    }
    dependency = [f"--dependency=afterok:{':'.join(after)}", "--kill-on-invalid-dep=yes"] if after else []
    answer = _call("sbatch", "--parsable", *dependency, str(script), env=env)
    if not (job := re.search(r"^(\d+)(;.*)?$", answer, re.MULTILINE)):
        raise FlowlmError(f"sbatch gave no job id: {answer.strip()!r}")
    return job[1]


def queued(names: Iterable[str]) -> dict[str, list[Queued]]:
    """By job id. Asking by name survives ids that Slurm has forgotten, or given out again."""
    jobs: dict[str, list[Queued]] = {}
    options = ["--all", "--noheader", "--array", "--format=%F|%T|%r", f"--name={','.join(names)}"]
    for line in _call("squeue", *options).splitlines():
        if line.count("|") >= 2:  # with SLURM_CLUSTERS there is a heading
            job, state, reason = line.split("|", 2)
            jobs.setdefault(job, []).append(Queued(state.lower(), reason))
    return jobs


def array_limit() -> int:
    """The most tasks that one array may have; 0 if the site has turned arrays off."""
    config = _call("scontrol", "show", "config")
    return min(map(int, re.findall(r"(?:MaxArraySize\s*|max_array_tasks)=\s*(\d+)", config)), default=0)


def _field(job: str, code: str) -> str:
    env = {**os.environ, "SLURM_TIME_FORMAT": "%s"}
    return _call("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--format={code}", env=env).strip()


def is_running(job: str) -> bool:
    return _field(job, "%T") == "RUNNING"


def end_time(job: str) -> int | None:
    """In seconds since 1970; None without a time limit."""
    answer = _field(job, "%e")
    return int(answer) if answer.isdigit() else None


def requeue(job: str) -> None:
    _call("scontrol", "requeue", job)
