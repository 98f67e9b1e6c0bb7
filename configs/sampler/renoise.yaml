# Fresh noise after each prediction, on a square-root grid that ends where early-stop does.
sampler: {early_stop: true, rho: 8, grid: power, power: 0.5, renoise: true, eta: 1.2}
