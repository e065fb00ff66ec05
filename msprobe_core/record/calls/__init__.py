"""Observe forward calls, and give each its name, place and source line."""
