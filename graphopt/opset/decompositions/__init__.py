"""Operators, and uses of them, that an older opset lacks, in terms of those that it has."""
