# The original ELF-L, unconditional on OpenWebText.
extends: [task/elf-owt, model/elf-l]
train: {epochs: 3}
