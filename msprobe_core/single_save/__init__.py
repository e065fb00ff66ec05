"""Save tensors by hand at chosen points of two runs, and compare them."""
