"""Run a call again: by its definition in high precision, or on the device under test."""
