"""The server's side of a deployment: its runs, their history and their status."""
