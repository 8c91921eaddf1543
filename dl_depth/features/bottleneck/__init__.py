"""Where a model's cost sits, and what rewrites of its layers would save."""
