"""Being started by a launcher, and being one for the devices of this machine."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from flowlm.errors import FlowlmError
from flowlm.stopping import STOPPED_EXIT_CODE, Stopped

_PARENT_PIPE = "FLOWLM_PARENT_PIPE"
_GRACE_SECONDS = 2
# Caching and generation have no handler: they die of the signal, and keep what they finished.
_STOPPED_CODES = (STOPPED_EXIT_CODE, -signal.SIGTERM, -signal.SIGUSR1)


def rank_and_count() -> tuple[int, int]:
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def adopt_launcher_environment() -> None:
    """Express any launcher's variables as torchrun's."""
    env = os.environ
    # SLURM_NTASKS is also set in the batch shell, where only one process runs.
    if not is_launched() and int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        env.update(
            RANK=env["SLURM_PROCID"], WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"], LOCAL_RANK=env["SLURM_LOCALID"]
        )
        # Not LOCAL_WORLD_SIZE: the nodes of one job may differ, and all must agree on how to meet.
        launch = (
            env.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID", "SRUN_COMM_PORT")
        )
        env["FLOWLM_LAUNCH_ID"] = "-".join(launch)
        if env.get("SLURM_STEP_NUM_NODES") == "1":
            env["LOCAL_WORLD_SIZE"] = env["WORLD_SIZE"]
        env.setdefault("OMP_NUM_THREADS", env.get("SLURM_CPUS_PER_TASK", "1"))
    if "LOCAL_SIZE" in env:
        env.setdefault("LOCAL_WORLD_SIZE", env["LOCAL_SIZE"])
    if (ranks_here := int(env.get("LOCAL_WORLD_SIZE", 1))) > 1:
        env.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // ranks_here)))
    if pipe := env.pop(_PARENT_PIPE, None):
        threading.Thread(target=_die_with_parent, args=(int(pipe),), daemon=True).start()


def meet_in(output: Path) -> None:
    """Bare srun has no rendezvous, so its ranks find each other through the output folder."""
    if launch := os.environ.get("FLOWLM_LAUNCH_ID"):
        os.environ["FLOWLM_MEETING_FILE"] = str(output / ".launches" / launch)


def _die_with_parent(pipe: int) -> None:
    """Ranks that outlived a killed launcher would keep the output folder locked."""
    os.read(pipe, 1)
    os._exit(1)


def local_rank_count(asked: int | None) -> int:
    """One rank for each visible GPU, unless told otherwise."""
    import torch

    gpus = torch.cuda.device_count()
    if asked is not None and (asked < 1 or 0 < gpus < asked):
        raise FlowlmError(
            f"--ranks must be from 1 to the {gpus} visible GPUs" if gpus else "--ranks must be at least 1"
        )
    return asked or max(1, gpus)


def launch(arguments: Sequence[str], ranks: int) -> None:
    """Run `flowlm ARGUMENTS` once for each rank, with no network port to agree on."""
    lifeline, held_open = os.pipe()
    with tempfile.TemporaryDirectory(prefix="flowlm-") as meeting:
        env = {
            **os.environ,
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
            "FLOWLM_MEETING_FILE": f"{meeting}/store",
            _PARENT_PIPE: str(lifeline),
        }
        command = [sys.executable, "-P", "-m", "flowlm_launch", *arguments]
        workers = [
            subprocess.Popen(command, env={**env, "RANK": str(r), "LOCAL_RANK": str(r)}, pass_fds=[lifeline])
            for r in range(ranks)
        ]
        try:
            codes = _wait_for(workers)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
            os.close(lifeline)
            os.close(held_open)
    if failures := [
        (rank, code) for rank, code in enumerate(codes) if code not in (None, 0, *_STOPPED_CODES)
    ]:
        rank, code = min(failures, key=lambda failure: failure[1] or 0)
        # A rank that exits with 1 has said why.
        raise FlowlmError("" if code == 1 else f"rank {rank} of `{arguments[0]}` ended with status {code}")
    if STOPPED_EXIT_CODE in codes:
        raise Stopped
    if any(codes):
        raise Stopped(f"`{arguments[0]}` was stopped by a signal; the same command continues")


def _wait_for(workers: list[subprocess.Popen[bytes]]) -> list[int | None]:
    """Until all end or one fails, passing on requests to stop. The terminal sends Ctrl-C to them itself."""

    def pass_on(number: int, _: object) -> None:
        for worker in workers if number != signal.SIGINT else ():
            worker.send_signal(number)

    handlers = {
        number: signal.signal(number, pass_on) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
    }
    try:
        while None in (codes := [worker.poll() for worker in workers]):
            if any(code not in (None, 0, STOPPED_EXIT_CODE) for code in codes):
                time.sleep(_GRACE_SECONDS)  # the rank that knows the cause may be the last to speak
                break
            time.sleep(0.05)
        return codes
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
