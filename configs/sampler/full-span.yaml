# Euler steps from noise to data.
sampler: {early_stop: false, grid: logit_normal, renoise: false}
