"""Prompts and responses to token ids."""

from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from flowlm.data.tokens import Vocabulary
from flowlm.errors import FlowlmError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_REMEMBERED_PROMPTS = 1 << 18


class RowTokenizer:
    """A prompt always gets the ids that it has alone, because that is all that generation will see.

    The response gets the rest of the joint tokenisation. Where one token would span both, it is
    tokenised alone instead.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", name: str) -> None:
        if tokenizer.eos_token_id is None:
            raise FlowlmError(f"the tokenizer of '{name}' has no end-of-text token; set data.tokenizer")
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise FlowlmError(f"the tokenizer of '{name}' has no tokenizer.json; set data.tokenizer")
        self.vocabulary = Vocabulary(
            len(tokenizer), tokenizer.eos_token_id, sorted(tokenizer.all_special_ids)
        )
        # A copy, because tokenizer.json may ask for truncation or padding.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._prompt_ids: dict[str, array[int]] = {}
        self.split_boundaries = 0

    def _encode(self, texts: list[str]) -> list["array[int]"]:
        return [
            array("i", row.ids) for row in self._backend.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def encode(
        self, prompts: Sequence[str], responses: Sequence[str]
    ) -> tuple[list["array[int]"], list[int]]:
        """Each row's ids (prompt, response, one EOS), and each prompt's length."""
        if len(self._prompt_ids) > _REMEMBERED_PROMPTS:
            self._prompt_ids.clear()
        unseen = list(set(prompts).difference(self._prompt_ids))
        self._prompt_ids.update(zip(unseen, self._encode(unseen), strict=True))
        heads = [self._prompt_ids[prompt] for prompt in prompts]
        rows = self._encode([prompt + response for prompt, response in zip(prompts, responses, strict=True)])
        spanned = [i for i, head in enumerate(heads) if rows[i][: len(head)] != head]
        for i, response in zip(spanned, self._encode([responses[i] for i in spanned]), strict=True):
            rows[i] = heads[i] + response
        self.split_boundaries += len(spanned)
        for row in rows:
            row.append(self.vocabulary.eos_id)
        return rows, [len(head) for head in heads]
