"""Carries out operators, and skips the costly ones until their values are read."""
