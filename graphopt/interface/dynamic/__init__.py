"""Making a fixed size dynamic."""
