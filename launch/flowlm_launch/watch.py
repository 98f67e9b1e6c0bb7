"""Generated text in a terminal."""

import difflib
import re
import time
from collections.abc import Iterable

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

_FRAME_SECONDS = 0.06  # a small model would otherwise be done before anything is seen


def printable(text: str) -> str:
    """A model can emit control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def _with_changes_marked(before: str, now: str) -> Text:
    old, new = re.findall(r"\s+|\S+", before), re.findall(r"\s+|\S+", now)
    text = Text()
    for change, _, _, start, end in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        text.append("".join(new[start:end]), style="" if change == "equal" else "bold yellow")
    return text


def show_settling(frames: Iterable[tuple[str, str]]) -> None:
    """Redraws in place with the changed words marked; into a file or pipe, prints a line for each step."""
    console, before = Console(), ""
    if not console.is_terminal:
        for call, (caption, text) in enumerate(frames, start=1):
            print(f"{call:4d}  {caption:>15}  {text.strip()!r}")
        return
    with Live(console=console, auto_refresh=False) as live:
        for call, (caption, text) in enumerate(frames, start=1):
            now = printable(text.strip())
            live.update(
                Group(Text(f"call {call}, {caption}", "dim"), _with_changes_marked(before, now)),
                refresh=True,
            )
            before = now
            time.sleep(_FRAME_SECONDS)
