"""Tokenised rows that wait on disk until it is known which of them are wanted."""

from array import array
from collections.abc import Sequence
from typing import IO

import numpy as np

from flowlm.data.tokens import TokenWriter
from flowlm_prep.tokenizing import TokenizedRow

_BLOCK_ROWS = 4096


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._prompt_len, self._total_len = array("i"), array("i")

    def extend(self, rows: Sequence[TokenizedRow]) -> None:
        self._file.write(b"".join(row.ids for row in rows))
        self._prompt_len.extend(row.prompt_len for row in rows)
        self._total_len.extend(len(row.ids) for row in rows)

    def write_to(self, writer: TokenWriter, copies: dict[str, np.ndarray]) -> None:
        """`copies` says for each split how often it takes each row."""
        self._file.seek(0)
        for first in range(0, len(self._total_len), _BLOCK_ROWS):
            block = slice(first, first + _BLOCK_ROWS)
            prompt_len, total_len = np.array(self._prompt_len[block]), np.array(self._total_len[block])
            ids = np.frombuffer(self._file.read(4 * int(total_len.sum())), dtype=np.int32)
            for split, counts in copies.items():
                for copy in range(counts[block].max()):
                    taken = counts[block] > copy
                    writer.add(split, ids[np.repeat(taken, total_len)], prompt_len[taken], total_len[taken])
