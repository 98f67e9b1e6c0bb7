# ELF-B on MMLU: the baseline.
extends: [task/mmlu, model/elf-b]
paper: mmlu-b
