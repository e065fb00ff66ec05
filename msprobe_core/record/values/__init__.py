"""Turn tensors and plain values into the entries of a record."""
