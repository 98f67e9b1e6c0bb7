# OpenWebText for ELF. Its authors did not release their packing, so the separator and the split are ours.
data:
  train: {path: Skylion007/openwebtext, split: train, all_but_last: 100000}
  tokenizer: google-t5/t5-small
  canvas: 1024
  packing: {frame: false, separate: true}
  validation:
    source: {path: Skylion007/openwebtext, split: train, last: 100000}
    max_rows: 1024
