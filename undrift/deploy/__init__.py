"""`undrift deploy`: write a federation's files, manage its sites, and rehearse it."""
