"""Runs that do the same mathematics in different pieces, with and without faults."""
