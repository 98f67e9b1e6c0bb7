# ELF-REG-L on Python code. REPA is off after two thirds.
extends: [task/code, model/elf-l, model/repa-reg]
paper: code-l-reg
repa: {end_fraction: 0.6666666666666666}
