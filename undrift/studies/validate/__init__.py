"""`validate` and `score`: how a model does on rows that it has not seen."""
