"""The benchmark data sets that have a task of their own."""
