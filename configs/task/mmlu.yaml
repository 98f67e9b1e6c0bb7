# Only the size, the epochs and the sampler are published. The corpus and prompt are ours; the rest is GSM8K's.
extends: [task/elf-reg-paper, data/mmlu, sampler/full-span]
train: {epochs: 30}
sampler: {nfe: 64, guidance: 3}
eval:
  main: {task: mmlu, seeds: [42, 43, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57]}
