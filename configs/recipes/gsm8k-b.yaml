# ELF-B on GSM8K: the baseline.
extends: [task/gsm8k, model/elf-b]
train: {epochs: 18}
