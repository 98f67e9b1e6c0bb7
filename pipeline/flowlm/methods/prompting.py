"""Text to prompt tokens as in training, and tokens back to text."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from tokenizers import Tokenizer

from flowlm.config import Section
from flowlm.data.templates import fill
from flowlm.errors import FlowlmError, first_line


class TextLayout(Section):
    """How text lay on the canvas in training."""

    canvas: int
    eos_id: int
    # pairs: prompt, response, EOS. packed: documents end to end. framed: the same between two EOS.
    rows: Literal["pairs", "packed", "framed"]
    prompt_template: str
    max_prompt_tokens: int | None


class Generation(NamedTuple):
    text: str
    ids: list[int]
    ended: bool  # False if the canvas ran out before a response did
    # What it took, retries included: network calls, and those times their canvas.
    calls: int = 0
    positions: int = 0


def until_eos(ids: list[int], eos_id: int) -> tuple[list[int], bool]:
    return (ids[: ids.index(eos_id)], True) if eos_id in ids else (ids, False)


class Prompter:
    def __init__(self, tokenizer_folder: Path, layout: TextLayout) -> None:
        self.layout, path = layout, tokenizer_folder / "tokenizer.json"
        try:
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise FlowlmError(f"cannot read {path}: {first_line(error)}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def token_ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def prompt_ids(self, question: str, *, template: bool = True) -> list[int]:
        layout = self.layout
        if layout.rows == "pairs" and template:
            return self.token_ids(fill(layout.prompt_template, {"prompt": question.strip()}))
        ids = self.token_ids(question)
        return [layout.eos_id, *ids] if ids and layout.rows == "framed" else ids

    def check(self, name: str, ids: Sequence[int]) -> None:
        fewest, canvas = int(self.layout.rows == "pairs"), self.layout.canvas
        if not fewest <= len(ids) < canvas:
            raise FlowlmError(
                f"{name} has {len(ids)} tokens, and must have {fewest} to {canvas - 1} "
                f"to leave room on a canvas of {canvas}"
            )

    def _text(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def response(self, ids: list[int]) -> Generation:
        """From the canvas after the prompt: up to the first EOS, or for plain text every document."""
        eos_id = self.layout.eos_id
        if self.layout.rows == "pairs":
            ids, ended = until_eos(ids, eos_id)
            return Generation(self._text(ids), ids, ended)
        documents = [list(run) for is_eos, run in itertools.groupby(ids, eos_id.__eq__) if not is_eos]
        return Generation("\n\n".join(map(self._text, documents)), ids, True)
