"""Everything before round 1."""
