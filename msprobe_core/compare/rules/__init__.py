"""The reasons that a cause can have."""
