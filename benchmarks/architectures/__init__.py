"""Planted faults and healthy pairs in tiny models of many transformers architectures."""
