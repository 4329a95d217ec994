"""What varies apart from the algorithm: aggregation, server steps, codecs, attacks, privacy."""
