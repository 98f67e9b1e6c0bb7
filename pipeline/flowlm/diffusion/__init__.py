"""Tensors in, tensors out: paths, time grids and samplers."""
