"""`graphopt inspect`: what a model holds, what it costs, and what could be improved."""
