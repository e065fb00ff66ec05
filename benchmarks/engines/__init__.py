"""Real vLLM on a CPU against transformers."""
