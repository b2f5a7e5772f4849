"""Rewrites that make any graph smaller and plainer, whatever it is deployed on."""
