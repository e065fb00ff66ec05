"""Schedule a training run."""
