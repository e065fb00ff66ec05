"""Watch a training run."""
