"""Examples and their signature, and how they are encoded, split and partitioned."""
