"""The hooks of the monitor."""
