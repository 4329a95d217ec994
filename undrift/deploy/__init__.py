"""`undrift deploy`: write a federation's files, run its server and sites, and train on it."""
