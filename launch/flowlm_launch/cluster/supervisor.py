"""What every batch script runs: start one srun step, pass on requests to stop, and requeue if unfinished.

It stays outside any container, where Slurm's commands are, and imports nothing heavy.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from flowlm.errors import FlowlmError
from flowlm.run_folder import RunFolder
from flowlm.stopping import STOPPED_EXIT_CODE
from flowlm_launch.cluster import scheduler

DEFAULT_MAX_REQUEUES = 20
FINISHED = "flowlm job: finished"  # `flowlm status` looks for this at the end of a log

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
# A stage that has no handler, or none yet, dies of the signal; srun reports that as a shell would.
_STOPPED_CODES = (STOPPED_EXIT_CODE, *(128 + number for number in _STOP_SIGNALS))
_STRAGGLER_SECONDS = 60
_RETRY_SECONDS = (5, 15, 30)


def _tell(message: str) -> None:
    print(f"flowlm job: {message}", file=sys.stderr, flush=True)


def _own_job() -> str:
    """One task of an array has the whole array's id as its SLURM_JOB_ID."""
    env = os.environ
    if "SLURM_ARRAY_TASK_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env["SLURM_JOB_ID"]


def _run_step(job: str, words: Sequence[str]) -> tuple[int, bool]:
    """srun's exit status, and whether the step was asked to stop."""
    env = dict(os.environ)
    with suppress(FlowlmError):  # the warning signal serves without it
        if "SLURM_JOB_END_TIME" not in env and (end := scheduler.end_time(job)):
            env["SLURM_JOB_END_TIME"] = str(end)
    # Killing on a bad exit would let the first rank that stops kill the one that publishes the checkpoint.
    options = ["--export=ALL", "--kill-on-bad-exit=0", f"--wait={_STRAGGLER_SECONDS}"]
    if cpus := env.get("SLURM_CPUS_PER_TASK"):  # Slurm 22.05's srun does not inherit it
        options.append(f"--cpus-per-task={cpus}")
    step = subprocess.Popen(["srun", *options, *words], env=env)
    was_asked = False

    def pass_on(*_: object) -> None:
        nonlocal was_asked
        was_asked = True
        step.send_signal(signal.SIGUSR1)  # srun forwards this one, and answers TERM by killing its tasks

    for number in _STOP_SIGNALS:
        signal.signal(number, pass_on)
    code = step.wait()
    return code if code >= 0 else 128 - code, was_asked or code in _STOPPED_CODES


def _requeue(job: str) -> None:
    # Slurm would also requeue a job that the user has just cancelled.
    if scheduler.is_running(job):
        _tell("requeueing")
        scheduler.requeue(job)
    else:
        _tell("ended by Slurm or by scancel")


def _requeue_patiently(job: str) -> None:
    """A busy controller times out now and then, which must not end a run of days."""
    for seconds in _RETRY_SECONDS:
        try:
            return _requeue(job)
        except FlowlmError as error:
            _tell(f"cannot requeue yet: {error}")
            time.sleep(seconds)
    return _requeue(job)


def supervise(words: Sequence[str], max_requeues: int, run: RunFolder | None) -> int:
    job, requeues = _own_job(), int(os.environ.get("SLURM_RESTART_COUNT", 0))
    at_the_cap = f"reached the cap of {max_requeues} requeues; submit it again to continue"
    if requeues > max_requeues:  # Slurm requeues by itself after preemption and node failure
        raise FlowlmError(at_the_cap)
    _tell(f"{job}, attempt {requeues + 1}, on {os.environ.get('SLURM_JOB_NODELIST')} at {time.ctime()}")
    saved_before = run and run.status()
    code, was_stopped = _run_step(job, words)
    if code == 0:
        print(FINISHED, file=sys.stderr, flush=True)
        return 0
    _tell("stopped unfinished" if was_stopped else f"failed with status {code}")
    # Ranks may notice a lost node before Slurm does. A fault that repeats saves nothing the next time.
    if was_stopped or (run and run.status()) != saved_before:
        if requeues == max_requeues:
            _tell(at_the_cap)
        else:
            _requeue_patiently(job)
    return code


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--max-requeues", type=int, default=os.environ.get("FLOWLM_MAX_REQUEUES", DEFAULT_MAX_REQUEUES)
    )
    parser.add_argument("--run", type=Path, help="requeue after a crash too, if this run saved meanwhile")
    parser.add_argument("words", nargs="+", help="after --: srun's options and the command")
    args = parser.parse_args()
    try:
        if "SLURM_JOB_ID" not in os.environ:
            raise FlowlmError("this script runs inside a Slurm job; start it with sbatch")
        return supervise(args.words, args.max_requeues, args.run and RunFolder(args.run))
    except (FlowlmError, OSError) as error:
        _tell(str(error))
        return 1


if __name__ == "__main__":
    sys.exit(main())
