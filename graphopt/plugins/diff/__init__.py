"""The difference between a model and an edited copy of it, as independent regions."""
