"""Hydra config groups, and the typed schema that validates them."""
