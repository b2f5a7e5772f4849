"""Patterns over a graph, written like the expressions that they match."""
