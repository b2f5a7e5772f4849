"""Rules, patterns, proposals, and the driver that applies them."""
