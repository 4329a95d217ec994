"""The smaller subcommands of `undrift`."""
