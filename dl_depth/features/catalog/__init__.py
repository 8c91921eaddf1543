"""The list of built-in models."""
