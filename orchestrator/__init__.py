"""The command line, and everything between a config and a stored, tracked sweep."""
