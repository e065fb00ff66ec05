"""What each value was computed from."""
