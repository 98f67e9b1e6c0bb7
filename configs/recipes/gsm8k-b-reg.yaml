# ELF-REG-B on GSM8K.
extends: [task/gsm8k, model/elf-b, model/repa-reg]
train: {epochs: 12}
