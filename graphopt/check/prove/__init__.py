"""Proving a rewrite for all sizes and values, by normal forms."""
