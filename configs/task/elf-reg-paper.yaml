# What all runs of the ELF-REG paper share.
extends: sampler/early-stop
seed: 42
encoder: {model: Qwen/Qwen3-0.6B-Base, layer: 20}
teacher: {model: Qwen/Qwen3-1.7B-Base}
repa: {weight: 0.5, teacher_layer: 20}
reg: {weight: 0.1, teacher_layer: 24}
cache: {codec: compact, precision: bf16}
optimizer: {lr: 0.002, warmup_epochs: 0.5, ema: [0.9999, 0.999], ema_warmup_updates: 1000}
train: {global_batch: 512, precision: bf16}
