"""Writing the sides of a claim as models, and running them in the worker."""
