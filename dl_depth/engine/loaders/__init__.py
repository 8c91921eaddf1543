"""One loader for each kind of MODEL, and the model's inputs."""
