"""Properties that every verdict must have, tried on randomly built models."""
