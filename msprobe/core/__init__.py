"""The peer's paths that need no framework."""
