"""What is done with a finished model: predicting, and adapting it to a new user."""
