# ELF-REG-L on MATH.
extends: [task/math, model/elf-l, model/repa-reg]
paper: math-l-reg
init: {recipe: gsm8k-l-reg}
