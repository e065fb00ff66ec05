"""Planted faults and healthy pairs, on which the diagnosis is scored."""
