"""The monitor's files: CSV tables and TensorBoard events."""
