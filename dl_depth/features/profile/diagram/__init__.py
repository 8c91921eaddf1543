"""The block diagram: boxes from layers, repeats folded, then SVG, Mermaid or DOT."""
