"""`flowlm status`: where a run and its jobs stand, from the queue and the run's own files."""

import json
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from flowlm.errors import FlowlmError
from flowlm.progress import say
from flowlm.run_folder import RunFolder
from flowlm_launch.cluster.record import Record, Submitted
from flowlm_launch.cluster.scheduler import Queued
from flowlm_launch.cluster.supervisor import FINISHED

_TAIL_BYTES = 1 << 14
_SHOWN_LINES = 20


def _last_lines(path: Path) -> list[str]:
    """Whole lines only. Of a progress bar, its last state."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        start = file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        lines = file.read().decode(errors="replace").split("\n")[1 if start else 0 : -1]
    return [line.rstrip().rpartition("\r")[2] for line in lines if line.strip()]


def _progress(run: RunFolder) -> str:
    status = run.status()
    logged = next((json.loads(line) for line in reversed(_last_lines(run.metrics)) if "\0" not in line), None)
    if logged is None:
        return "no step logged yet"
    parts = [f"step {logged['step']:,}" + (f" of {status['steps']:,}" if status else "")]
    if logged["loss"] is not None:
        parts.append(f"loss {logged['loss']:.4f}")
    if logged["eta_s"]:
        parts.append(f"ETA {timedelta(seconds=round(logged['eta_s']))} of training")
    parts.append(f"saved at step {status['step']:,}" if status else "not saved yet")
    return ", ".join(parts)


def _has_finished(log: Path) -> bool:
    # A site's epilog may write after it.
    own = [line for line in _last_lines(log) if FINISHED.partition(":")[0] + ":" in line]
    return bool(own) and own[-1].endswith(FINISHED)


def _states(logs: list[Path], queued: list[Queued], others: str) -> Counter[str]:
    """Of a job's tasks. Slurm forgets a job minutes after its end, so the logs tell how it ended."""
    states = Counter(f"{state} ({reason})" if state == "pending" else state for state, reason in queued)
    if finished := min(sum(map(_has_finished, logs)), len(logs) - len(queued)):
        states["finished"] = finished
    if rest := len(logs) - states.total():
        states[others] = rest
    return states


def _job_lines(record: Record) -> Iterator[str]:
    queue: dict[Submitted, list[Queued]] | None
    try:
        queue = record.in_queue()
    except FlowlmError as error:
        say(f"Cannot read the queue, so unfinished jobs may still be in it: {error}")
        queue = None
    failed_log = None
    for job in record.jobs():
        logs, queued = record.logs(job), (queue or {}).get(job, [])
        unfinished = [log for log in logs if log.exists() and not _has_finished(log)]
        others = "unfinished" if queue is None else "failed" if unfinished else "never started"
        states = _states(logs, queued, others)
        summary = ", ".join(f"{n} {state}" if job.tasks > 1 else state for state, n in states.items())
        yield f"  {job.stage:<8} job {job.id:<9} {summary}"
        if "failed" in states and failed_log is None:
            # The logs of tasks that still run are the fresh ones.
            failed_log = min(unfinished, key=lambda log: log.stat().st_mtime)
    if failed_log is not None:
        yield f"The end of {failed_log}:"
        yield from (f"  {line}" for line in _last_lines(failed_log)[-_SHOWN_LINES:])


def print_status(path: Path) -> None:
    run, record = RunFolder(path), Record(path)
    if not (run.config.exists() or record.jobs()):
        raise FlowlmError(f"{path} is not the output folder of a run that was started or submitted")
    if run.status() is None and (earlier := record.earlier()) and earlier.jobs():
        print_status(earlier.run)
    print(f"{path}: {_progress(run)}")
    for line in _job_lines(record):
        print(line)
