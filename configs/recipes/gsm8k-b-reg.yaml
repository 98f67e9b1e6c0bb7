# ELF-REG-B on GSM8K.
extends: [task/gsm8k, model/elf-b, model/repa-reg]
paper: gsm8k-b-reg
train: {epochs: 12}
