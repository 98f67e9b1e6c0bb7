"""Generating over benchmarks, and scoring the result."""
