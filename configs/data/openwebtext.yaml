# OpenWebText, as LangFlow packs it. The last 100,000 documents are the validation split.
data:
  train: {path: Skylion007/openwebtext, split: train, all_but_last: 100000}
  tokenizer: openai-community/gpt2
  canvas: 1024
  packing: {frame: true, separate: true}
  validation:
    source: {path: Skylion007/openwebtext, split: train, last: 100000}
    max_rows: 1024
