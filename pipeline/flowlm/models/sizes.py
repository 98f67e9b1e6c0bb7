"""What the sizes of all our transformers share."""

from typing import Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from flowlm.config import Section


class TransformerSize(Section):
    width: PositiveInt = 768
    depth: PositiveInt = 12
    heads: PositiveInt = 12
    mlp_ratio: PositiveFloat = 4.0

    @model_validator(mode="after")
    def _heads_have_even_width(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"width {self.width} must be a multiple of twice the {self.heads} heads")
        return self
