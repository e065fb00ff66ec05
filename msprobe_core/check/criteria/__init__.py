"""Decide whether a result is near enough to its reference."""
