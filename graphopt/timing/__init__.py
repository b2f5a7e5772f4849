"""Measuring latency: `graphopt bench`, and the choices that `--tune` makes from it."""
