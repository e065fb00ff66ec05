"""MindTorch: `import torch` backed by MindSpore, through msadapter."""
