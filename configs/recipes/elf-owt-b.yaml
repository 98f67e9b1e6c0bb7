# The original ELF-B, unconditional on OpenWebText.
extends: [task/elf-owt, model/elf-b]
train: {epochs: 5}
sampler: {nfe: 33, sde_gamma: 1.5}
