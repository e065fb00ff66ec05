"""The JAX backend of msprobe. It traces a call again with marks, and runs that trace beside the real call."""
