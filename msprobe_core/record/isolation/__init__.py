"""Give each module the golden run's inputs and gradients, so that it shows its own error and none of the drift."""
