"""Where a run's clients execute: in this process, or under Flower's simulation."""
