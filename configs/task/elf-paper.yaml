# What all runs of the original ELF paper share. T5-small costs little, so it runs live and nothing is cached.
extends: sampler/full-span
encoder: {model: google-t5/t5-small, layer: null, latent_std: 0.2, live: true}
cache: {precision: bf16}
optimizer: {lr: 0.002, ema: [0.9999], ema_warmup_updates: 0}
train: {global_batch: 512, precision: bf16}
