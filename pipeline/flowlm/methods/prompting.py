"""Text to prompt tokens as in training, and tokens back to text."""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from flowlm.data.templates import fill
from flowlm.errors import FlowlmError, first_line


class Prompter:
    def __init__(
        self, tokenizer_folder: Path, template: str, canvas: int, max_prompt_tokens: int | None
    ) -> None:
        self.template, self.canvas, self.max_prompt_tokens = template, canvas, max_prompt_tokens
        try:
            self._tokenizer = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise FlowlmError(
                f"cannot read {tokenizer_folder / 'tokenizer.json'}: {first_line(error)}"
            ) from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def token_ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def prompt_ids(self, question: str, *, template: bool = True) -> list[int]:
        return self.token_ids(fill(self.template, {"prompt": question.strip()}) if template else question)

    def check(self, name: str, ids: Sequence[int]) -> None:
        if not 0 < len(ids) < self.canvas:
            raise FlowlmError(
                f"{name} has {len(ids)} tokens, and must have 1 to {self.canvas - 1} "
                f"to leave room on a canvas of {self.canvas}"
            )

    def text(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)
