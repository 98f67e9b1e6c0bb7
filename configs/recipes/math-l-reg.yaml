# ELF-REG-L on MATH.
extends: [task/math, model/elf-l, model/repa-reg]
init: {recipe: gsm8k-l-reg}
