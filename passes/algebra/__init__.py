"""Identities of tensor algebra that leave fewer nodes."""
