"""Training objectives and generation."""
