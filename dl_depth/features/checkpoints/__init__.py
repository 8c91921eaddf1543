"""Reads checkpoints, and explains why one does not load."""
