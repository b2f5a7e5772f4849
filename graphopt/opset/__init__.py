"""Bringing a model to another opset."""
