"""Runs whose curves part at an unknown step: two traces, two monitored runs, and `msprobe diagnose`."""
