"""Models from YAML specs, the built-in ones among them."""
