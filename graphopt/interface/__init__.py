"""Changing how a model is called: cuts, dynamic sizes, wrappers, pictures and caches."""
