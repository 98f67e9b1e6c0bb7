"""Prompt and response templates."""

import re
from collections.abc import Mapping

_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def fill(template: str, fields: Mapping[str, str]) -> str:
    """Replace `{name}` for each name in `fields`. All other braces, such as LaTeX's, stay text."""
    return _PLACEHOLDER.sub(lambda match: fields.get(match[1], match[0]), template)
