"""`undrift sweep`: Bayesian search on validation data, with equal trials for each strategy."""
