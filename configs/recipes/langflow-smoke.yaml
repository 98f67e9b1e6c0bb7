# LangFlow through every stage in seconds, on generated letters and with no download.
method: langflow
data:
  train: {path: "synthetic:markov", limit: 256}
  validation: {source: {path: "synthetic:markov", split: test, limit: 8}}
  tokenizer: "synthetic:qwen3-encoder" # one token for each byte
  canvas: 16
  packing: {separate: false}
model: {width: 32, depth: 2, heads: 2, condition_width: 16, dropout: 0}
objective: {bias_ramp_steps: 4, gumbel_location: 2}
optimizer: {kind: adamw, lr: 0.003, warmup_steps: 2, ema: [0.9, 0.99], ema_warmup: count}
train: {steps: 12, global_batch: 10, micro_batch: 5, precision: fp32, compile: false, save_every: 4, validate_every: 6}
sampler: {nfe: 4}
likelihood:
  validation: {steps: 4}
eval:
  main:
    task: gen-ppl
    data: {path: "synthetic:markov", limit: 64}
    scorer: "synthetic:qwen3-teacher"
    limit: 8
    precision: fp32
    compile: false
