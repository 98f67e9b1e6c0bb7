# Every stage in seconds, with tiny random Qwen3 models and no download. It learns nothing of use.
data:
  train: {path: "synthetic:arithmetic", limit: 96}
  canvas: 112
  decontaminate: false
encoder: {model: "synthetic:qwen3-encoder", layer: 2}
teacher: {model: "synthetic:qwen3-teacher"}
cache: {precision: fp32, shard_rows: 32}
model: {width: 32, depth: 2, heads: 2, bottleneck: 16}
repa: {enabled: true, depth: 1, teacher_layer: 2, projector_width: 32}
reg: {enabled: true, teacher_layer: 3}
optimizer: {lr: 0.003, warmup_steps: 2, ema: [0.9, 0.99], ema_warmup_updates: 0}
train: {steps: 12, global_batch: 10, micro_batch: 5, precision: fp32, compile: false, save_every: 4}
sampler: {nfe: 4}
eval:
  main:
    task: numeric
    data: "synthetic:arithmetic"
    limit: 8
    precision: fp32
    compile: false
    analysis: {limit: 2, exits: [2], recovery: [0.1, 0.5]}
