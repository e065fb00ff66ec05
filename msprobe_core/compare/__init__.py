"""Comparison: pair the calls of two dumps, measure each pair, and find the causes of their difference."""
