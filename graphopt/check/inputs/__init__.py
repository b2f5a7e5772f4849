"""The inputs of a check: their sizes, their values, and those captured from real runs."""
