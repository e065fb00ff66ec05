"""The error bound, and the search for the first value beyond it."""
