"""Finding the clients, and exchanging messages with them."""
