"""What `graphopt demo` runs on."""
