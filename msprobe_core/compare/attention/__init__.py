"""Attention in one form, whichever ops a run computes it with."""
