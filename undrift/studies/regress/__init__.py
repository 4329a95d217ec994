"""`undrift regress`: a regression on every row of every site."""
