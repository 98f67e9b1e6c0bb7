"""Continuous diffusion language models."""
