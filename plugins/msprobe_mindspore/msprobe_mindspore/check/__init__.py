"""MindSpore and MindTorch in the operator check: running their ops, and what those mean in PyTorch."""
