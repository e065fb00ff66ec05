"""The msprobe backend of tinynet."""
