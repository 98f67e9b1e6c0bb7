"""The elastic canvas: which of a few lengths each row trains on, and which a prompt is answered on.

Were every row simply put on the tightest canvas that fits, the canvas would tell the model how long to
answer. So a canvas is first drawn from the prompt alone. docs/elastic.md has the reasoning.
"""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from flowlm.config import Section
from flowlm.data.tokens import TokenRows

_PROMPT_BINS, _ROWS_IN_A_BIN = 16, 200


class ElasticConfig(Section):
    canvases: list[PositiveInt] = Field(min_length=1)  # the shorter ones; data.canvas is the longest
    fit: float = Field(default=0.7, gt=0, le=1)  # the share of responses that a prompt's first canvas holds
    loose_prob: float = Field(default=0.15, ge=0, le=1)  # of training on a longer canvas than needed
    loose_steps: NonNegativeInt = 2  # by up to this many
    cut_prob: float = Field(default=0.3, ge=0, lt=1)  # of leaving a long row cut off, which teaches "no EOS"
    cache: Literal["auto", "full", "trimmed"] = "auto"  # auto: the full canvas's cache, if it is there

    @model_validator(mode="after")
    def _canvases_rise(self) -> Self:
        if self.canvases != sorted(set(self.canvases)):
            raise ValueError("canvases must rise")
        return self


class CanvasLadder(Section):
    """The canvases, and the room to leave after a prompt, as found in the training data."""

    canvases: list[int]
    prompt_lengths: list[int]  # the upper ends of bins
    rooms: list[int]  # for each bin

    @classmethod
    def fitted(
        cls, config: ElasticConfig, longest: int, prompt_len: np.ndarray, total_len: np.ndarray
    ) -> Self:
        count = int(np.clip(len(prompt_len) // _ROWS_IN_A_BIN, 1, _PROMPT_BINS))
        ends = np.unique(np.quantile(prompt_len, np.arange(1, count + 1) / count, method="higher"))
        bins, responses = np.searchsorted(ends, prompt_len), total_len - prompt_len
        rooms = [
            int(np.quantile(responses[bins == b], config.fit, method="higher")) for b in range(len(ends))
        ]
        return cls(canvases=[*config.canvases, longest], prompt_lengths=ends.tolist(), rooms=rooms)

    def rung_for(self, lengths: np.ndarray) -> np.ndarray:
        """The index of the shortest canvas that holds each length, or else of the longest."""
        return np.searchsorted(self.canvases[:-1], lengths)

    def first_rung(self, prompt_len: np.ndarray) -> np.ndarray:
        bins = np.searchsorted(self.prompt_lengths[:-1], prompt_len)
        return self.rung_for(prompt_len + np.array(self.rooms)[bins])

    def at(self, rungs: np.ndarray) -> np.ndarray:
        return np.array(self.canvases)[np.minimum(rungs, len(self.canvases) - 1)]


@dataclass(frozen=True)
class Elastic:
    config: ElasticConfig
    ladder: CanvasLadder

    def _needed_rung(self, rows: TokenRows) -> np.ndarray:
        return np.maximum(self.ladder.first_rung(rows.prompt_len), self.ladder.rung_for(rows.total_len))

    def longest_canvases(self, rows: TokenRows) -> np.ndarray:
        """The most of each row that training ever reads."""
        return self.ladder.at(self._needed_rung(rows) + self.config.loose_steps)

    def draw_canvases(self, rows: TokenRows, rng: np.random.Generator) -> np.ndarray:
        config, ladder = self.config, self.ladder
        first, needed = ladder.first_rung(rows.prompt_len), self._needed_rung(rows)
        cut_coin, loose_coin, place = rng.random((3, len(rows)))
        loose = needed + (loose_coin < config.loose_prob) * np.ceil(place * config.loose_steps).astype(int)
        # A cut row is on one of the canvases that generation would try before the one that fits.
        cut = first + (place * (needed - first)).astype(int)
        return ladder.at(np.where((needed > first) & (cut_coin < config.cut_prob), cut, loose))
