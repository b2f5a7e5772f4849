"""Lossy results: metrics, budgets, samples, calibration and the search."""
