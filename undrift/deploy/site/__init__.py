"""A site's side of a deployment: its node, and the checks before a run."""
