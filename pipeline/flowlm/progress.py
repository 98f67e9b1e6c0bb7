"""What a command tells the user while it works. Only the first rank speaks."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def _is_silent() -> bool:
    return os.environ.get("RANK", "0") != "0"


def progress(
    items: Iterable[Any] | None = None, *, label: str, unit: str, total: int | None = None, done: int = 0
) -> tqdm:
    """A progress bar, redrawn rarely when standard error is a log file."""
    interval = 0.2 if sys.stderr.isatty() else 30.0
    return tqdm(
        items,
        desc=label,
        unit=unit,
        total=total,
        initial=done,
        disable=_is_silent(),
        mininterval=interval,
        maxinterval=max(interval, 10.0),
        dynamic_ncols=True,
    )


def say(message: str) -> None:
    if not _is_silent():
        tqdm.write(message, file=sys.stderr)
