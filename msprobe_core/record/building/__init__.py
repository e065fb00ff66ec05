"""Dumps that are built from arrays, for a runtime without live modules or an autograd graph."""
