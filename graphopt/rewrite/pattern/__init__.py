"""Patterns over a graph, written like the expressions that they match."""

from graphopt.rewrite.pattern.core import roots as roots
