"""Models and samples on disk: loading with lazy weights, limits, and atomic saving."""
