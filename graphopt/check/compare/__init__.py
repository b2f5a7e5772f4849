"""Comparing what two sides give: the tolerance, its exemptions, and the reference."""
