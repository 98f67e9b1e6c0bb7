"""The training loop and what it stands on: DeepSpeed, the optimizer, checkpoints."""
