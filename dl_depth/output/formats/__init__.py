"""A document as text for a terminal, Markdown, LaTeX, CSV, an HTML page or a plot."""
