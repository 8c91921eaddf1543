"""Aligns two architectures, and words the edits between them."""
