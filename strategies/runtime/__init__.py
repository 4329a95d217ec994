"""What calls an algorithm's hooks, on the server and at a client."""
