"""Published MindSpore ports against their PyTorch originals."""
