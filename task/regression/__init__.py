"""The mathematics of exact regression, on arrays. `regress` and `strategy=newton` share it."""
