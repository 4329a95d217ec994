"""From the settings to each client's examples: read once, cached, held out and dealt."""
