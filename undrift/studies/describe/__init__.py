"""`undrift describe` and `undrift partition`: the sites side by side."""
