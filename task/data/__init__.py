"""From files to each client's examples: readers, encoding, splits, partitions and the cache."""
