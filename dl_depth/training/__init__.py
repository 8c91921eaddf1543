"""Gradient measurements and the training protocol."""
