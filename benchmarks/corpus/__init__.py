"""Builders of the benchmark corpus. They need the packages in requirements.txt."""
