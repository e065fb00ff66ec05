"""The framework-neutral core of msprobe.

PYTEST_DONT_REWRITE: without this word, pytest warns when a plugin's package was imported before it started.
"""

__version__ = "0.2.0"
