"""Cards, what fits on them, and the time that a trace would take on them."""
