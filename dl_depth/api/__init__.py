"""What the commands do, for Python callers. The torch side is imported only when a model has to run."""
