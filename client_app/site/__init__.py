"""What a site's rules look at: its own settings, a message, its data, and earlier messages."""
