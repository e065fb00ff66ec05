"""The framework-neutral core of msprobe."""

__version__ = "0.1.0"
