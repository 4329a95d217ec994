"""Formats in which other programs can use a trained model."""
