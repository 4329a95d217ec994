"""One file per algorithm, with its Flower Strategy and its NumPyClient, and their shared parts."""
