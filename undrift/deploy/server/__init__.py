"""The server's side of a deployment: the SuperLink, its gate, and the runs on it."""
