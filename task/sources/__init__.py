"""Readers that turn each task's files into a `Corpus`."""
