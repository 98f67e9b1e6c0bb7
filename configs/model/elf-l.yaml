# ELF-L: 32 blocks of width 1280.
model: {width: 1280, depth: 32, heads: 16}
repa: {depth: 8}
