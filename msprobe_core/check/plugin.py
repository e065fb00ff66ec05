"""The hooks of the operator check."""
