# Real text at a size that a laptop trains: GSM8K's own training split over SmolLM2-135M. The losses fall;
# expect no accuracy. For local files, set data.train=train.jsonl eval.main.data=test.jsonl.
extends: quickstart
data:
  train: {path: openai/gsm8k, name: main, revision: 740312add88f781978c0658806c59bc2815b9866}
  canvas: 256
  decontaminate: true
  validation: {fraction: 0.02, max_rows: 100}
train: {steps: 300, global_batch: 10, micro_batch: 10, validate_every: 100}
sampler: {nfe: 8}
eval:
  main: {task: gsm8k, data: null, limit: 32, analysis: null}
