"""The faults of parallel layouts and of token arrangements, one rule a file."""
