"""PyTorch in the operator check: running its ops, and the definitions of the fused ones."""
