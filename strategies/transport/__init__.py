"""Messages, their packing and masking, and clients' stored state."""
