"""Runs two models on the same weights and inputs, so that PyTorch decides whether they are the same."""
