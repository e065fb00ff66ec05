"""The peer's paths into the training monitor."""
