extends: [task/elf-paper, data/openwebtext-t5]
objective: {decoder_noise_scale: 5, score_tail: false}
optimizer: {warmup_epochs: 0.5}
sampler: {nfe: 65, sde_gamma: 1.0, guidance: 3}
eval:
  main:
    task: gen-ppl
    data: {path: Skylion007/openwebtext, split: train, last: 100000}
    real_tokenizer: google-t5/t5-small
    # 1,000 samples. A seed has one time grid, so several seeds stand in for the authors' grid per batch.
    limit: 125
    seeds: [42, 43, 44, 45, 46, 47, 48, 49]
