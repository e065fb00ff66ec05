"""Observe the gradients of calls and parameters."""
