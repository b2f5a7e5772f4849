"""Hooks, the discovery of plugins, and the choice and order of passes."""
