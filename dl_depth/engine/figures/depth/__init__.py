"""Weight layers, the paths through them, and the depth figures."""
