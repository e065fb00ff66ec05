"""What experiments on live models need of PyTorch."""
