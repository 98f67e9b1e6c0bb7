# ELF-REG-B on MMLU.
extends: [task/mmlu, model/elf-b, model/repa-reg]
paper: mmlu-b-reg
