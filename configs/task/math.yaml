extends: [task/elf-reg-paper, data/math]
optimizer: {warmup_epochs: 0.25, ema_warmup_updates: 0}
train: {epochs: 8}
init: {epoch: 7.5, ema: 0.999}
sampler: {nfe: 128, guidance: 2}
eval:
  main:
    task: math500
    seeds: [42, 43, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57]
    sweep: {nfe: [64]}
    # The paper's figures cut prompts at 256 tokens: add cut_prompts_at: 256 to compare with them.
