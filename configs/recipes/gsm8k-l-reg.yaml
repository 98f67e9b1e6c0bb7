# ELF-REG-L on GSM8K. math-l-reg starts from its epoch 7.5.
extends: [task/gsm8k, model/elf-l, model/repa-reg]
paper: gsm8k-l-reg
train: {epochs: 12, keep_epochs: [7.5]}
