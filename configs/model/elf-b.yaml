# ELF-B: 12 blocks of width 768.
model: {width: 768, depth: 12, heads: 12}
repa: {depth: 4}
