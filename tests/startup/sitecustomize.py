"""Runs at the start of the tests' Python processes, which have this folder on their PYTHONPATH."""

import gc

# With the default of 700, the cycle collector takes a quarter of the time of importing a framework.
gc.set_threshold(20_000)
