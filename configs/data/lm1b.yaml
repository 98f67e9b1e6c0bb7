# One Billion Words, as LangFlow packs it. The original Hub dataset is a script, which `datasets` no longer
# runs; this is a Parquet copy.
data:
  train: {path: dvruette/lm1b, split: train, detokenizer: lm1b}
  tokenizer: google-bert/bert-base-uncased
  canvas: 128
  packing: {frame: true, separate: true}
  validation:
    source: {path: dvruette/lm1b, split: test, detokenizer: lm1b}
    max_rows: 1024
