# ELF-B on GSM8K: the baseline.
extends: [task/gsm8k, model/elf-b]
paper: gsm8k-b
train: {epochs: 18}
