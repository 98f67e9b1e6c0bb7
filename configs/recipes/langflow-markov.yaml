# LangFlow on a Markov source whose entropy is known: 14.27 nats a row. A minute or two on a CPU.
extends: langflow-smoke
data:
  train: "synthetic:markov"
  validation: {source: {path: "synthetic:markov", split: test}}
model: {width: 48, depth: 3, heads: 4}
objective: {bias_ramp_steps: 50, gumbel_location: 3.5, gumbel_entropy: 3}
# AdamW stalls at the single-letter frequencies on this source; Muon does not.
optimizer: {kind: muon, lr: 0.006, warmup_steps: 50, decay_fraction: 0.4, ema: [0.99]}
train: {steps: 2400, global_batch: 64, micro_batch: 64, save_every: 1000, validate_every: 500, loader_threads: 1}
sampler: {nfe: 64}
eval:
  main: {limit: 64, sweep: {nfe: [4, 16]}}
likelihood:
  validation: {steps: 48, batch: 256}
