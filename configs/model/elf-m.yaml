# ELF-M: 24 blocks of width 1056. No REPA depth is published for it; 6 is a quarter of the way, as in L.
model: {width: 1056, depth: 24, heads: 16}
repa: {depth: 6}
