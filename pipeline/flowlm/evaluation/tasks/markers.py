"""Where in a worked response the answer starts."""

import re

_MARKER = re.compile(r"####|answer is|answer:", re.IGNORECASE)


def after_last_marker(response: str) -> str | None:
    """What follows the last `####`, `answer is` or `answer:`; None if there is none."""
    parts = _MARKER.split(response)
    return parts[-1] if len(parts) > 1 else None
