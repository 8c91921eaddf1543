"""Gradient norms and the gradient-weighted depth."""
