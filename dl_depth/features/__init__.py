"""One folder for each thing that a user asks, with its passes, analysis, result and view."""
