# ELF-REG's headline sampler: the first eighth of a logit-normal grid, then the last clean prediction.
sampler: {early_stop: true, rho: 8, grid: logit_normal, renoise: false}
