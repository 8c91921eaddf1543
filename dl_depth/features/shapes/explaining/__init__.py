"""Rules that explain a shape failure from the trace. They need no torch."""
