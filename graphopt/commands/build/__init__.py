"""`graphopt build`: several models, each optimized, gated, and skipped when nothing changed."""
