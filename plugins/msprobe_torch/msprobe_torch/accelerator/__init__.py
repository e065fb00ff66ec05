"""Tensors on a GPU or an NPU."""
