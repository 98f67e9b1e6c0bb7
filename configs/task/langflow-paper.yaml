# What both runs of the LangFlow paper share.
method: langflow
seed: 1
model: {width: 768, depth: 12, heads: 12, condition_width: 128, dropout: 0.1}
optimizer: {kind: adamw, lr: 0.0003, warmup_steps: 2500, ema: [0.9999], ema_warmup: count}
train: {steps: 1000000, global_batch: 512, micro_batch: auto, precision: bf16, save_every: 2500, validate_every: 5000}
