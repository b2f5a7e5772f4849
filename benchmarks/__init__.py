"""Benchmarks of graphopt. docs/benchmarks.md gives their commands and methods."""
