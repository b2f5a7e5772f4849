"""Models that are deployed together: a folder of them, and what they generate."""
