"""The README.md of an exported model."""

from collections.abc import Mapping
from typing import Any

from flowlm.methods.generator import ModelSpec


def model_card(spec: ModelSpec, source: Mapping[str, Any], parameters: int) -> str:
    facts = {
        **spec.facts(),
        "Parameters": f"{parameters:,}",
        "Canvas": f"{spec.canvas} tokens, any prompt included",
        "Default network calls": spec.sampler.network_calls,
        **{key.replace("_", " ").capitalize(): f"`{value}`" for key, value in source.items()},
    }
    table = "\n".join(f"| {name} | {value} |" for name, value in facts.items())
    is_prompted = spec.text.rows == "pairs"
    return f"""---
library_name: flowlm
pipeline_tag: text-generation
tags: [diffusion, continuous-diffusion, {spec.method}]
---

# {facts["Method"]}

A continuous diffusion language model for flowlm. It denoises a whole canvas at once, then reads the tokens
off it. It {"answers prompts like those" if is_prompted else "writes text like that"} it was trained on.

```python
import flowlm

model = flowlm.load("path/to/this/folder")  # or its Hub id
print(model.generate("{"your question" if is_prompted else ""}"))
```

| | |
|---|---|
{table}
"""
