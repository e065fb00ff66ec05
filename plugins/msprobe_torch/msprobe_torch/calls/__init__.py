"""Seeing the calls of ops, collectives, extensions and compiled regions."""
