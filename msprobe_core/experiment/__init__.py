"""Experiments on live models: copy weights, isolate each module, confirm the causes, and trace a compiler's fault."""
