"""Prompts and responses, or documents, to token ids."""

from __future__ import annotations

import itertools
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from flowlm.data.plain_tokenizer import PlainTokenizer
from flowlm.data.tokens import Vocabulary
from flowlm.errors import FlowlmError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_REMEMBERED_PROMPTS = 1 << 18
SPANNING_TOKEN = (
    "rows have a token that would span prompt and response, so the two were tokenised apart; "
    "move a trailing space from data.prompt_template to data.response_template"
)
UNKNOWN_TOKEN = "rows hold characters that the tokenizer cannot spell"
UNKNOWN_IN_TEXT = "tokens stand for characters that the tokenizer cannot spell"


class TokenizedRow(NamedTuple):
    ids: array[int]  # prompt, response, one EOS
    prompt_len: int


class RowTokenizer:
    """A prompt always gets the ids that it has alone, because that is all that generation will see.

    The response gets the rest of the joint tokenisation, or its own where a token would span both.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
        if tokenizer.eos_token_id is None:
            raise FlowlmError(f"the tokenizer of '{name}' has no end-of-text token; set data.tokenizer")
        self._plain = PlainTokenizer(tokenizer, name)
        self.vocabulary = Vocabulary(
            len(tokenizer), tokenizer.eos_token_id, sorted(tokenizer.all_special_ids)
        )
        self.warnings: Counter[str] = Counter()
        self._prompt_ids: dict[str, array[int]] = {}

    def _encode(self, texts: list[str]) -> list[array[int]]:
        return [array("i", ids) for ids in self._plain.encode(texts)]

    def encode(self, prompts: Sequence[str], responses: Sequence[str]) -> list[TokenizedRow]:
        if len(self._prompt_ids) > _REMEMBERED_PROMPTS:
            self._prompt_ids.clear()
        unseen = list({prompt for prompt in prompts if prompt not in self._prompt_ids})
        self._prompt_ids.update(zip(unseen, self._encode(unseen), strict=True))
        heads = [self._prompt_ids[prompt] for prompt in prompts]
        rows = self._encode([prompt + response for prompt, response in zip(prompts, responses, strict=True)])
        spanned = [i for i, head in enumerate(heads) if rows[i][: len(head)] != head]
        for i, response in zip(spanned, self._encode([responses[i] for i in spanned]), strict=True):
            rows[i] = heads[i] + response
        self.warnings[SPANNING_TOKEN] += len(spanned)
        if self._plain.unknown_id is not None:
            self.warnings[UNKNOWN_TOKEN] += sum(self._plain.unknown_id in row for row in rows)
        for row in rows:
            row.append(self.vocabulary.eos_id)
        return [TokenizedRow(row, len(head)) for row, head in zip(rows, heads, strict=True)]


class DocumentTokenizer:
    """Documents to one run of ids."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, name: str, *, separate: bool) -> None:
        # BERT has no end-of-text token. The published LM1B runs frame and separate with [CLS], never [SEP].
        eos_id = tokenizer.cls_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        if eos_id is None:
            raise FlowlmError(f"the tokenizer of '{name}' has no end-of-text token; set data.tokenizer")
        self._plain, self._separate = PlainTokenizer(tokenizer, name), separate
        self.vocabulary = Vocabulary(len(tokenizer), eos_id, sorted(tokenizer.all_special_ids))
        self.warnings: Counter[str] = Counter()

    def encode(self, documents: list[str]) -> np.ndarray:
        rows = self._plain.encode([text.strip() for text in documents] if self._separate else documents)
        if self._separate:
            for row in rows:
                row.append(self.vocabulary.eos_id)
        ids = np.fromiter(itertools.chain.from_iterable(rows), dtype=np.int32)
        if self._plain.unknown_id is not None:
            self.warnings[UNKNOWN_IN_TEXT] += int((ids == self._plain.unknown_id).sum())
        return ids
