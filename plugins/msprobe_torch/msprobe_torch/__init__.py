"""The PyTorch backend of msprobe. Importing this package imports no framework."""
