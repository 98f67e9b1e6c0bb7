# ELF-L on GSM8K: the baseline. math-l starts from its epoch 7.5.
extends: [task/gsm8k, model/elf-l]
paper: gsm8k-l
train: {epochs: 15, keep_epochs: [7.5]}
