# The original ELF-M, unconditional on OpenWebText.
extends: [task/elf-owt, model/elf-m]
train: {epochs: 4}
