"""Faults that nobody chose: one token of real source code is changed, and its effect is measured without msprobe."""
