"""Whether shapes fit, why not, and the fixes that make them."""
