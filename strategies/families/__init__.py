"""What several algorithms share: clustering and subspaces."""
