# Turns ELF into ELF-REG.
repa: {enabled: true}
reg: {enabled: true}
