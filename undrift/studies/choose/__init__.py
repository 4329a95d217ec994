"""`undrift choose`: tune candidates and references alike, and repeat them until one is best."""
