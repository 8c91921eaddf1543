"""The trace of a pass, with its shapes and settings."""
