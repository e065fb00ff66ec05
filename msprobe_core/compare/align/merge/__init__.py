"""Assemble the pieces of two runs into two dumps of one shape."""
