# ELF-L on MATH: the baseline.
extends: [task/math, model/elf-l]
paper: math-l
init: {recipe: gsm8k-l}
