"""Arithmetic on host arrays, shared by recording and comparison."""
