"""Many models at once: side by side, in a sweep, or as a file of candidates."""
