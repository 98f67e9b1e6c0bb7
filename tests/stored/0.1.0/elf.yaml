data: {train: {path: "synthetic:arithmetic", limit: 4}, canvas: 100, decontaminate: false}
encoder: {model: "synthetic:qwen3-encoder", layer: 2}
teacher: {model: "synthetic:qwen3-encoder"}
cache: {precision: fp32}
model: {width: 8, depth: 1, heads: 2, bottleneck: 4, restrict_vocabulary: true}
repa: {enabled: true, depth: 1, teacher_layer: 2, projector_width: 4}
reg: {enabled: true, teacher_layer: 3}
optimizer: {lr: 0.02, warmup_steps: 0, ema: [0.5]}
train: {steps: 3, global_batch: 5, precision: fp32, compile: false}
sampler: {nfe: 3}
eval:
  main: {task: numeric, data: "synthetic:arithmetic", limit: 1, precision: fp32}
