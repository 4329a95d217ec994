"""What the server can ask of a site: `Query`, and one file for each kind."""
