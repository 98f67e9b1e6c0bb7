method: langflow
data: {train: {path: "synthetic:markov", limit: 8}, tokenizer: "synthetic:qwen3-encoder", canvas: 16, packing: {}}
model: {width: 8, depth: 1, heads: 2, condition_width: 4, dropout: 0}
optimizer: {kind: adamw, lr: 0.02, warmup_steps: 0, ema: [0.5]}
train: {steps: 3, global_batch: 5, precision: fp32, compile: false}
sampler: {nfe: 3}
likelihood:
  main: {data: {path: "synthetic:markov", limit: 2}, steps: 2}
