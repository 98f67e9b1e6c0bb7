# ELF-L on Python code: the baseline.
extends: [task/code, model/elf-l]
paper: code-l
