"""OUTPUT/slurm: a run's frozen recipe, scripts and logs, and the jobs that were last queued for it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from flowlm.digests import fingerprint
from flowlm.storage import read_manifest, write_manifest
from flowlm_launch.cluster import scheduler

FORMAT, VERSION = "flowlm-submission", 1


class Submitted(NamedTuple):
    stage: str
    id: str
    name: str
    tasks: int


@dataclass(frozen=True)
class Record:
    run: Path

    @property
    def folder(self) -> Path:
        return self.run / "slurm"

    @property
    def recipe(self) -> Path:
        return self.folder / "recipe.yaml"

    @property
    def _manifest(self) -> Path:
        return self.folder / "jobs.json"

    def script(self, stage: str) -> Path:
        return self.folder / f"{stage}.sbatch"

    def job_name(self, stage: str) -> str:
        readable = re.sub(r"[^\w.-]", "_", self.run.name, flags=re.ASCII)[:40]
        return f"{stage}-{readable}-{fingerprint(str(self.run))[:6]}"

    def log_pattern(self, stage: str, tasks: int) -> str:
        return f"{str(self.folder).replace('%', '%%')}/{stage}-{'%A_%a' if tasks > 1 else '%j'}.log"

    def logs(self, job: Submitted) -> list[Path]:
        suffixes = [f"_{task}" for task in range(job.tasks)] if job.tasks > 1 else [""]
        return [self.folder / f"{job.stage}-{job.id}{suffix}.log" for suffix in suffixes]

    def lock(self) -> FileLock:
        """Held while submitting, so that the second of two submissions sees the jobs of the first."""
        return FileLock(self.folder / ".lock")

    def write(self, jobs: Sequence[Submitted], earlier: Path | None) -> None:
        content = {"jobs": [job._asdict() for job in jobs], "earlier": earlier and str(earlier)}
        write_manifest(self._manifest, FORMAT, VERSION, content)

    def _read(self) -> dict:
        return read_manifest(self._manifest, FORMAT, VERSION) if self._manifest.exists() else {}

    def jobs(self) -> list[Submitted]:
        return [Submitted(**job) for job in self._read().get("jobs", [])]

    def earlier(self) -> "Record | None":
        """Of the run whose training this one was queued behind."""
        path = self._read().get("earlier")
        return Record(Path(path)) if path else None

    def in_queue(self) -> dict[Submitted, list[scheduler.Queued]]:
        jobs = self.jobs()
        queue = scheduler.queued(job.name for job in jobs) if jobs else {}
        return {job: queue[job.id] for job in jobs if job.id in queue}
