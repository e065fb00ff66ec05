"""Compare the weights of two checkpoints, in any formats, without loading a model."""
