"""The task `grad_probe`, and the comparison of two of its runs."""
