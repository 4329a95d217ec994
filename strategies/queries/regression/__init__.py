"""What `undrift regress` asks the sites."""
