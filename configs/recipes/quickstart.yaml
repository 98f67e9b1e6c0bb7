# ELF-REG in minutes on two CPU cores: one-digit word problems over frozen SmolLM2-135M states.
data:
  train: {path: "synthetic:arithmetic", limit: 4000}
  canvas: 36
  decontaminate: false # the problems are near-duplicates by design; no test question is in the training split
encoder: {model: HuggingFaceTB/SmolLM2-135M, layer: 4}
teacher: {model: HuggingFaceTB/SmolLM2-135M}
model: {width: 128, depth: 4, heads: 4, bottleneck: 64, restrict_vocabulary: true}
repa: {enabled: true, depth: 2, teacher_layer: 6, projector_width: 128}
reg: {enabled: true, teacher_layer: 8}
optimizer:
  lr: 0.003
  warmup_steps: 50
  decay_fraction: 0.4
  newton_schulz_in_bf16: true
  ema: [0.99]
  ema_warmup_updates: 0
train: {steps: 1200, global_batch: 40, micro_batch: 40, compile: false, loader_threads: 1}
sampler: {nfe: 32}
eval:
  main: {task: numeric, data: "synthetic:arithmetic", limit: 400, compile: false, analysis: {limit: 16}}
