"""Quicker ways to the result of the one training loop."""
