"""Gradients, optimizers and loss scales."""
