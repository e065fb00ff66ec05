"""The files that hold whole tensors."""
