"""Record-level differential privacy: what each site does, records and is refused."""
