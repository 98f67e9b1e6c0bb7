# sums, on an elastic canvas.
extends: sums
elastic: {canvases: [88, 112], loose_steps: 1}
