# A small task on which the elastic canvas can be measured: answers of 13 to 78 bytes on a canvas that is
# three quarters padding. The encoder is a tiny random one, so nothing downloads.
data:
  train: "synthetic:sums"
  canvas: 272
  prompt_template: "{prompt}"
  decontaminate: false
encoder: {model: "synthetic:qwen3-encoder", layer: 1}
cache: {precision: fp32}
model: {width: 64, depth: 3, heads: 2, bottleneck: 32, restrict_vocabulary: true}
objective:
  path: {noise_scale: 1.5}
optimizer: {lr: 0.01, warmup_steps: 30, decay_fraction: 0.4, ema: [0.98], ema_warmup_updates: 0}
train: {steps: 1200, global_batch: 30, micro_batch: 30, compile: false, loader_threads: 1, save_every: 10000}
sampler: {nfe: 16, renoise: true, grid: power}
eval:
  main: {task: numeric, data: "synthetic:sums", limit: 400, rule: strict, compile: false}
