"""Figures as pure functions of a recorded graph. Nothing here imports torch."""
