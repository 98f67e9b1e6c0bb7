"""The README.md of an exported model."""

from collections.abc import Mapping
from typing import Any

from flowlm.methods.elf_generator import ElfSpec


def model_card(spec: ElfSpec, source: Mapping[str, Any], parameters: int) -> str:
    shape, encoder, sampler = spec.shape, spec.encoder, spec.sampler
    where = f"`{encoder.model}` at `{encoder.commit}`" if encoder.commit else "in the folder `encoder`"
    facts = {
        "Network": f"{shape.depth} blocks of width {shape.width}, {parameters / 1e6:,.1f}M parameters",
        "Canvas": f"{spec.canvas} tokens, prompt included",
        "Frozen encoder": where + (f", layer {encoder.layer}" if encoder.layer else ""),
        "Token head": f"{len(shape.head_tokens or range(shape.vocabulary)):,} of {shape.vocabulary:,} tokens",
        "Default sampler": f"{sampler.nfe} network calls, guidance {sampler.guidance:g}",
        **{key.capitalize(): f"`{value}`" for key, value in source.items()},
    }
    table = "\n".join(f"| {name} | {value} |" for name, value in facts.items())
    return f"""---
library_name: flowlm
pipeline_tag: text-generation
tags: [diffusion, continuous-diffusion, elf]
---

# {"ELF-REG" if shape.reg_width else "ELF"}

A continuous diffusion language model for flowlm. It denoises a whole response in the latent space of a
frozen encoder, then decodes it in one call. It answers prompts like those it was trained on.

```python
import flowlm

model = flowlm.load("path/to/this/folder")  # or its Hub id
print(model.generate("your question"))
```

| | |
|---|---|
{table}
"""
