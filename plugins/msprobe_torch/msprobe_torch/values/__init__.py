"""Reading tensors on the host."""
