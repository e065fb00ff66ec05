"""The choice of a token: what two runs compute from their logits, token by token."""
