"""The base classes of an algorithm's two halves, and what they hand to each other."""
