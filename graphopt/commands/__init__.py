"""What is behind `build`, `inspect` and `bench`."""
