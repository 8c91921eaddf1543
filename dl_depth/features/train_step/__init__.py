"""The compute and memory of a training step."""
