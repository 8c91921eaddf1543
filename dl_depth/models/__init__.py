"""MODEL strings to modules."""
