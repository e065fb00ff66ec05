"""The MindSpore and MindTorch backend of msprobe. Importing this package imports no framework."""
