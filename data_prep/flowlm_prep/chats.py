"""A conversation as a prompt and a response."""

from typing import Any

from flowlm.data.table_files import Row
from flowlm_prep.examples import BadCell, Dropped, Example, as_text, unpacked

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def _turn(message: Any, column: str) -> tuple[str, str]:
    role = isinstance(message, dict) and (message.get("role") or message.get("from"))
    if not isinstance(role, str):
        raise BadCell(f'column \'{column}\' must hold a list of {{"role": ..., "content": ...}}')
    content = message.get("content", message.get("value"))
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise Dropped("chat holds more than text")
        content = "\n".join(as_text(part.get("text"), column) for part in content)
    role = role.strip().lower()
    return _SHAREGPT_ROLES.get(role, role), as_text(content, column)


def chat_example(row: Row, column: str) -> Example:
    """The assistant's last message answers all that precedes it."""
    messages = unpacked(row[column]) or []
    turns = [_turn(message, column) for message in (messages if isinstance(messages, list) else [None])]
    if not turns or turns[-1][0] != "assistant":
        raise Dropped("chat does not end with the assistant")
    history = [(role, text) for role, text in turns[:-1] if text]
    questions = tuple(text for role, text in history if role == "user")
    if len(questions) == 1 and all(role in ("system", "user") for role, _ in history):
        prompt = "\n\n".join(text for _, text in history)
    else:
        prompt = "\n\n".join(f"{role.capitalize()}: {text}" for role, text in history)
    return Example(prompt, turns[-1][1], parts=questions)
