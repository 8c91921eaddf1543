"""One forward pass to a Graph."""
