"""Joining the ranks of a job, whichever launcher started them."""

import atexit
import os
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from flowlm.devices import local_device
from flowlm.errors import FlowlmError
from flowlm.storage import write_text

T = TypeVar("T")

_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    device: torch.device
    host_group: Any  # for Python objects, which would otherwise travel through the GPU

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, group=self.host_group)
        return values

    def each(self, action: Callable[[], T]) -> list[T]:
        """Every rank's result. If one fails, all raise, so that none is left waiting."""
        outcome: T | FlowlmError
        try:
            outcome = action()
        except (FlowlmError, OSError) as error:
            outcome = FlowlmError(str(error))
        results = []
        for result in self.gather(outcome):
            if isinstance(result, FlowlmError):
                raise result
            results.append(result)
        return results

    def first(self, action: Callable[[], T]) -> T:
        """Act on the first rank only, and share the result."""
        return self.each(lambda: [action()] if self.is_first else [])[0][0]

    def for_background(self) -> "Ranks":
        """The same ranks over another group, for collectives in another thread."""
        return Ranks(self.rank, self.count, self.device, dist.new_group(backend="gloo", timeout=_TIMEOUT))


def _meet_through(file: Path, rank: int, count: int, on_one_machine: bool) -> dist.Store:
    file.parent.mkdir(parents=True, exist_ok=True)
    if on_one_machine:
        return dist.FileStore(str(file), count)
    # The system picks a free port, so jobs that share a node cannot collide.
    if rank == 0:
        host = os.environ.get("MASTER_ADDR", socket.gethostname())
        store = dist.TCPStore(host, 0, count, is_master=True, timeout=_TIMEOUT, wait_for_workers=False)
        write_text(file, f"{host} {store.port}")
        return store
    deadline = time.monotonic() + _TIMEOUT.total_seconds()
    while file not in file.parent.iterdir():  # listing defeats NFS's cache of missing names
        if time.monotonic() > deadline:
            raise FlowlmError(f"rank 0 never wrote {file}; is the output folder on a shared file system?")
        time.sleep(0.1)
    host, port = file.read_text().split()
    return dist.TCPStore(host, int(port), count, timeout=_TIMEOUT)


def _leave() -> None:
    # After an error the other ranks may be inside a collective, and NCCL would wait for them.
    if not hasattr(sys, "last_value") and dist.is_initialized():
        dist.destroy_process_group()


def join_ranks() -> Ranks:
    """Reads RANK, WORLD_SIZE and LOCAL_WORLD_SIZE; with none of them, this process is the only rank.

    A launcher with no rendezvous of its own sets FLOWLM_MEETING_FILE to a path that no other launch uses.
    """
    device = local_device()
    if device.type == "cuda":
        # DeepSpeed takes it for the GPU's index, which is 0 where srun shows each rank only its own.
        os.environ["LOCAL_RANK"] = str(device.index)
    if not dist.is_initialized():
        rank, count = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        on_one_machine = count == int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if on_one_machine and "lo" in dict(socket.if_nameindex()).values():
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store: dist.Store | None = None
        if count == 1:
            store = dist.HashStore()
        elif "FLOWLM_MEETING_FILE" in os.environ:
            store = _meet_through(Path(os.environ["FLOWLM_MEETING_FILE"]), rank, count, on_one_machine)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=_TIMEOUT)
        atexit.register(_leave)
    host_group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    return Ranks(dist.get_rank(), dist.get_world_size(), device, host_group)
