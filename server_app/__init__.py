"""The ServerApp: node discovery, rounds, checkpoints, the run folder and observers."""
