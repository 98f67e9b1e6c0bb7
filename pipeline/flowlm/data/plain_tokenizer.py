"""Text to its ids and nothing more: no special tokens, truncation or padding."""

from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from flowlm.errors import FlowlmError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class PlainTokenizer:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", name: str) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise FlowlmError(f"the tokenizer of '{name}' has no tokenizer.json; choose another")
        # Byte-level tokenizers spell everything, and merely name their EOS as the unknown token.
        self.unknown_id = None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id
        # A copy, because tokenizer.json may ask for truncation or padding.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [row.ids for row in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, rows: list[list[int]]) -> list[str]:
        return self._backend.decode_batch(rows, skip_special_tokens=True)
