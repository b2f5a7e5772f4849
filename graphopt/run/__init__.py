"""One run of the optimizer: the pipeline, bisection, and tuning."""
