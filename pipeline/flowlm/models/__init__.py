"""Networks: the ELF transformer and the frozen language models."""
