# ELF's summarisation and translation: label drop in training, and CFG over 64 Euler steps and the decoder.
extends: task/elf-paper
objective: {label_drop_prob: 0.1}
optimizer: {warmup_steps: 5000}
train: {epochs: 100}
sampler: {nfe: 65, cfg: 2, guidance: 1}
