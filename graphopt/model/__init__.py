"""Models and samples on disk: loading, saving, the interface, limits and opset upgrades."""
