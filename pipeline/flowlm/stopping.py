"""Requests to save and stop: TERM, USR1, Ctrl-C, or the end of the job's time."""

import math
import os
import signal
import time
from types import FrameType
from typing import Any, Self

# EX_TEMPFAIL: the work is saved but unfinished, and the same command continues it.
STOPPED_EXIT_CODE = 75


class Stopped(Exception):
    pass


class StopRequest:
    """While entered, the signals set a flag instead of ending the process. A second Ctrl-C ends it."""

    def __init__(self, time_limit_minutes: float | None = None, margin_seconds: float = 0) -> None:
        own_limit = time.time() + 60 * time_limit_minutes if time_limit_minutes else math.inf
        self._deadline = min(own_limit, float(os.environ.get("SLURM_JOB_END_TIME", "inf")) - margin_seconds)
        self._signalled = False
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        self._signalled = True
        if number == signal.SIGINT:
            signal.signal(number, self._handlers[number])

    def is_due(self, next_chance_seconds: float = 0) -> bool:
        return self._signalled or time.time() + next_chance_seconds >= self._deadline
