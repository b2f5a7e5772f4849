"""What the built-in passes share."""
