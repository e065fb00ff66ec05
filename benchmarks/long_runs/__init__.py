"""Runs of 300 steps whose sides round differently throughout, with faults at seeded steps."""
