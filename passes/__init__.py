"""The built-in passes, registered like those of any other plugin."""
